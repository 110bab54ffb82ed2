"""A recipe, applied to TensorRT's builder. This runs in the build's own process."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import onnx

from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write, cache_folder
from amr_trt.engines import versions
from amr_trt.engines.emulation import emulate_refused
from amr_trt.engines.recipe import Recipe
from amr_trt.engines.source import free_axes, is_pruned, matching_nodes, norm_nodes
from amr_trt.engines.versions import HAS_TIMING_CACHE, VERSION, Logger, load_plugin, trt
from amr_trt.model.graph import is_quantized, state_kernel_shapes

_TIMINGS_FORMAT = 1


class NetworkRefused(Exception):
    """TensorRT's own reason, as against a setting that is wrong."""


def build(graph: bytes, recipe: Recipe, gpu: str, warn: Callable[[str], object]) -> bytes:
    tools = cache(partial(_tools, recipe))  # A builder takes many seconds to make.
    while True:
        try:
            return _build(graph, recipe, gpu, tools)
        except NetworkRefused as error:
            reason = str(error)
        model = onnx.load_from_string(graph)
        if not (layers := emulate_refused(model, reason)):
            raise NetworkRefused(reason)
        warn(
            f"{VERSION} has no INT8 kernel for {', '.join(layers)} on this GPU, so that runs in "
            f"floats, with INT8's rounding. It said: {reason}"
        )
        graph = model.SerializeToString()
        del model


def _tools(recipe: Recipe) -> tuple[Logger, Any]:
    logger = Logger()
    trt.init_libnvinfer_plugins(logger, "")
    for path in recipe.plugin_paths():
        load_plugin(path)
    return logger, trt.Builder(logger)


def _build(
    graph: bytes, recipe: Recipe, gpu: str, tools: Callable[[], tuple[Logger, Any]]
) -> bytes:
    model, profile = onnx.load_from_string(graph), recipe.profile()
    fp32_nodes = matching_nodes(model, recipe.fp32_layers)
    fp32_nodes |= norm_nodes(model) if recipe.precision == "fp16" else set()
    sparse = recipe.sparsity != "never" and is_pruned(model)
    if recipe.sparsity == "require" and not sparse:
        raise UserError(
            "`sparsity` is require, and no layer's weights are pruned 2:4. "
            "Prune the model while training it, or set auto."
        )
    state_kernel_shapes(model)
    if profile:
        free_axes(model, profile)
    versions.check_offered(recipe, is_quantized(model))

    logger, builder = tools()
    network, config = versions.prepare_build(builder, model, recipe, fp32_nodes)
    _configure(builder, config, recipe, sparse)
    graph, nodes = model.SerializeToString(), {node.name for node in model.graph.node}
    del model  # A robot has little memory to spare for a build.
    parser = versions.new_parser(network, logger, recipe)
    if not parser.parse(graph):
        raise NetworkRefused(" ".join(str(parser.get_error(0)).split()))
    versions.keep_fp32(network, config, recipe, fp32_nodes, nodes)
    if profile:
        shapes = builder.create_optimization_profile()
        shapes.set_shape(network.get_input(0).name, *profile)
        config.add_optimization_profile(shapes)
    with _timing_cache(config, recipe, gpu):
        logger.take_errors()  # Such as of a refused cache, which would pass for the build's.
        plan = builder.build_serialized_network(network, config)
    if plan is None:  # After the timings are saved, as another try may follow.
        raise NetworkRefused(logger.take_errors())
    return bytes(plan)


def _configure(builder: Any, config: Any, recipe: Recipe, sparse: bool) -> None:
    config.builder_optimization_level = recipe.optimization_level
    if recipe.precision == "fp32" or recipe.fp32_layers:
        config.clear_flag(trt.BuilderFlag.TF32)
    if sparse:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if recipe.workspace_mib:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, recipe.workspace_mib * 2**20)
    if recipe.aux_streams >= 0:
        config.max_aux_streams = recipe.aux_streams
    if recipe.layer_details or recipe.dla_core >= 0:  # Only the details tell what fell back.
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if recipe.dla_core >= 0:
        check_dla(recipe.dla_core, builder.num_DLA_cores)
        config.default_device_type, config.DLA_core = trt.DeviceType.DLA, recipe.dla_core
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    if recipe.build_route:
        versions.set_build_route(config, recipe.build_route)


def check_dla(core: int, cores: int) -> None:
    if core >= cores:
        raise UserError(
            versions.dla_obstacle(trt.__version__)
            or f"`dla_core` is {core}, but {VERSION} finds {cores or 'no'} DLA cores here. "
            + ("Choose a lower one." if cores else "Remove it.")
        )


@contextmanager
def _timing_cache(config: Any, recipe: Recipe, gpu: str) -> Iterator[None]:
    """Around a build, which it spares from timing the layers that an earlier one has timed.

    A cache that is damaged or cannot be saved costs only time.
    """
    if not (gpu and recipe.timing_cache and HAS_TIMING_CACHE):
        yield
        return
    # It holds each layer's best tactic, which is best only among those that were allowed.
    key = [VERSION, gpu, recipe.optimization_level, recipe.workspace_mib, recipe.build_route]
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
    path, stored = cache_folder() / "timings" / f"{name}.cache", b""
    with suppress(OSError):
        header, _, content = path.read_bytes().partition(b"\n")
        stored = content if header == _header(content) else b""
    timings = config.create_timing_cache(stored)
    if timings is None or not config.set_timing_cache(timings, False):
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    yield
    content = bytes(timings.serialize())
    with suppress(OSError), atomic_write(path) as file:
        file.write(_header(content) + b"\n" + content)


def _header(content: bytes) -> bytes:
    return json.dumps(
        {"format": _TIMINGS_FORMAT, "sha256": hashlib.sha256(content).hexdigest()}
    ).encode()
