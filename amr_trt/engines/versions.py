"""Every difference between TensorRT 8.6, 10 and 11. TensorRT-RTX has the API of 11."""

import ctypes
import json
import logging
import re
from functools import cache
from pathlib import Path
from typing import Any

import onnx

from amr_trt.core.errors import UserError
from amr_trt.engines.emulation import divide_before_rounding
from amr_trt.engines.half import to_half
from amr_trt.engines.recipe import Recipe
from amr_trt.model.graph import is_quantized

try:
    import tensorrt as trt
except ModuleNotFoundError:
    import tensorrt_rtx as trt

__all__ = ["trt"]  # Other files take TensorRT from here, so that it is chosen only once.

VERSION = f"{trt.__name__} {trt.__version__}"
_ONLY_STRONG_TYPES = not hasattr(trt.BuilderFlag, "FP16")
_BEFORE_10 = not hasattr(trt, "ExecutionContextAllocationStrategy")
HAS_TIMING_CACHE = trt.__name__ != "tensorrt_rtx"

if _BEFORE_10 and tuple(map(int, trt.__version__.split(".")[:2])) < (8, 6):
    raise UserError(f"This is {VERSION}, and amr_trt needs 8.6 or later. Upgrade to JetPack 6.")


log = logging.getLogger(__name__)


class Logger(trt.ILogger):
    """Keeps errors, because TensorRT's calls return only None or False."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self._errors.append(message)
        elif severity == trt.ILogger.Severity.WARNING:
            log.debug("TensorRT: %s", message)

    def take_errors(self) -> str:
        errors, self._errors = self._errors, []
        return " ".join(" ".join(errors[:3]).split())[:600] or "no reason given"


def dla_obstacle(version: str, quantized: bool = False) -> str:
    """Why this version of TensorRT cannot use a DLA; empty if it can."""
    numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
    if (10, 8) <= numbers < (11, 4, 1):
        return (
            f"`dla_core` is set, and TensorRT {version} has no DLA support, which ended with 10.7 "
            "and returned in 11.4.1. Remove it, or use JetPack 6, or 7.2.2 on an AGX Orin."
        )
    if quantized and numbers < (11,):
        return (
            f"`dla_core` is set for an INT8 model, and the DLA of TensorRT {version} takes no Q/DQ "
            "nodes. Remove `dla_core`, or give it the float model and no `int8_model`."
        )
    return ""


def new_parser(network: Any, logger: Logger, recipe: Recipe) -> Any:
    parser = trt.OnnxParser(network, logger)
    if recipe.dla_core >= 0 and hasattr(trt.OnnxParserFlag, "ADJUST_FOR_DLA"):
        parser.set_flag(trt.OnnxParserFlag.ADJUST_FOR_DLA)  # Else it makes layers that a DLA lacks.
    return parser


def check_offered(recipe: Recipe, quantized: bool) -> None:
    """Before making a builder, which takes seconds."""
    if recipe.dla_core >= 0 and (obstacle := dla_obstacle(trt.__version__, quantized)):
        raise UserError(obstacle)
    if recipe.strongly_typed and _BEFORE_10:
        raise UserError(f"`strongly_typed` needs TensorRT 10, and this is {VERSION}. Remove it.")
    if recipe.build_route and not hasattr(trt.IBuilderConfig, "build_route"):
        raise UserError(f"`build_route` needs TensorRT 11.1, and this is {VERSION}. Remove it.")


def prepare_build(
    builder: Any, model: onnx.ModelProto, recipe: Recipe, fp32_nodes: set[str]
) -> tuple[Any, Any]:
    """An empty network and its settings. Where types come from the graph, `model` is changed."""
    config, flags = builder.create_builder_config(), trt.NetworkDefinitionCreationFlag
    if _ONLY_STRONG_TYPES or recipe.strongly_typed:
        if recipe.precision == "fp16":
            to_half(model, fp32_nodes)
        return builder.create_network(1 << int(flags.STRONGLY_TYPED)), config
    if recipe.precision == "fp16":
        config.set_flag(trt.BuilderFlag.FP16)
    if is_quantized(model):
        config.set_flag(trt.BuilderFlag.INT8)  # With Q/DQ, this reaches only the marked layers.
        divide_before_rounding(model)
    if _BEFORE_10:
        # Off by default from 10 on. They load a gigabyte of libraries, and seldom win.
        libraries = (trt.TacticSource.CUBLAS, trt.TacticSource.CUBLAS_LT, trt.TacticSource.CUDNN)
        config.set_tactic_sources(
            config.get_tactic_sources() & ~sum(1 << int(s) for s in libraries)
        )
        if recipe.shapes:  # Else each slot's context would need a profile of its own.
            config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
    return builder.create_network(1 << int(flags.EXPLICIT_BATCH) if _BEFORE_10 else 0), config


def keep_fp32(network: Any, config: Any, recipe: Recipe, kept: set[str], nodes: set[str]) -> None:
    """In a parsed network whose types TensorRT chooses. `nodes` are all the graph's names."""
    if _ONLY_STRONG_TYPES or recipe.strongly_typed or recipe.precision == "fp32" or not kept:
        return
    untyped = (trt.LayerType.CONSTANT, trt.LayerType.QUANTIZE, trt.LayerType.DEQUANTIZE)
    held = 0
    for layer in map(network.get_layer, range(network.num_layers)):
        # The parser numbers the further layers that it makes of one node.
        node = layer.name if layer.name in nodes else re.sub(r"_\d+$", "", layer.name)
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        floats = [index for index, tensor in enumerate(outputs) if tensor.dtype == trt.float32]
        if node in kept and floats and layer.type not in untyped:
            layer.precision, held = trt.float32, held + 1
            for index in floats:
                layer.set_output_type(index, trt.float32)
    if not held and recipe.fp32_layers:
        raise UserError("`fp32_layers` matches no layer that computes in floats. Name others.")
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)


def route_knobs() -> list[dict[str, Any]]:
    """TensorRT's own knobs: each has `option`, `allowed_values`, `default_value` and `help`."""
    if not hasattr(trt.IBuilderConfig, "all_build_routes"):
        return []
    logger = Logger()
    builder = trt.Builder(logger)
    return _knobs_of(builder.create_builder_config())


def _knobs_of(config: Any) -> list[dict[str, Any]]:
    return list(json.loads(config.all_build_routes or "{}").get("tuner_options", []))


def set_build_route(config: Any, route: str) -> None:
    """TensorRT ignores a route that it does not offer, which would pass for one that was tried."""
    known = {knob["option"] for knob in _knobs_of(config)}
    for name in sorted({part.partition("=")[0] for part in route.split()} - known):
        raise UserError(
            f"`build_route` sets {name}, which {VERSION} does not offer. "
            "See `amr-trt tune --list-knobs`."
        )
    config.build_route = route


def scratch_size(engine: Any) -> int:
    size = getattr(engine, "device_memory_size_v2", None)
    return int(engine.device_memory_size if size is None else size)


def bare_context(engine: Any) -> Any:
    """A context with no memory for activations; None if TensorRT refuses."""
    if _BEFORE_10:
        return engine.create_execution_context_without_device_memory()
    return engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)


def create_context(engine: Any, scratch: int) -> Any:
    """A context whose activations live at `scratch`; None if TensorRT refuses."""
    context = bare_context(engine)
    if context is not None and hasattr(context, "set_device_memory"):
        context.set_device_memory(scratch, scratch_size(engine))
    elif context is not None:
        context.device_memory = scratch
    return context


@cache
def load_plugin(path: Path) -> ctypes.CDLL:
    """For the builder and the runtime alike.

    A library registers its plugins as it loads, or else lists them when TensorRT asks.
    """
    try:
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise UserError(
            f"`plugins` names {path}, which does not load: {error}. "
            "Build it for this machine and this TensorRT."
        ) from None
    if _has_plugin_entry(library):
        # This also fails for a library that does both. A missing plugin is named when it is needed.
        trt.get_plugin_registry().load_library(str(path))
    return library


def _has_plugin_entry(library: Any) -> bool:
    return hasattr(library, "getPluginCreators" if _BEFORE_10 else "getCreators")
