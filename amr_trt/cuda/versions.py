"""Every difference between TensorRT 8.6, 10 and 11. TensorRT-RTX has the API of 11."""

import logging
import warnings
from typing import Any

from amr_trt.frames.errors import UserError

try:
    import tensorrt as trt
except ModuleNotFoundError:
    import tensorrt_rtx as trt

__all__ = ["VERSION", "Logger", "create_context", "prepare_build", "scratch_size", "trt"]

VERSION = f"{trt.__name__} {trt.__version__}"
_ONLY_STRONG_TYPES = not hasattr(trt.BuilderFlag, "FP16")
_BEFORE_10 = not hasattr(trt, "ExecutionContextAllocationStrategy")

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


def prepare_build(builder: Any, graph: bytes, precision: str) -> tuple[Any, Any, bytes]:
    """An empty network, its settings, and the ONNX graph to parse into it."""
    config, flags = builder.create_builder_config(), trt.NetworkDefinitionCreationFlag
    if precision == "fp32":
        config.clear_flag(trt.BuilderFlag.TF32)
    if _ONLY_STRONG_TYPES:
        network = builder.create_network(1 << int(flags.STRONGLY_TYPED))
        return network, config, _to_fp16(graph) if precision == "fp16" else graph
    if precision == "fp16":
        config.set_flag(trt.BuilderFlag.FP16)
    if _BEFORE_10:
        # Off by default from 10 on. They load a gigabyte of libraries, and seldom win.
        libraries = (trt.TacticSource.CUBLAS, trt.TacticSource.CUBLAS_LT, trt.TacticSource.CUDNN)
        config.set_tactic_sources(
            config.get_tactic_sources() & ~sum(1 << int(s) for s in libraries)
        )
    return (
        builder.create_network(1 << int(flags.EXPLICIT_BATCH) if _BEFORE_10 else 0),
        config,
        graph,
    )


def _to_fp16(graph: bytes) -> bytes:
    import onnx
    from onnxconverter_common import float16

    # Its default list and limits suit ONNX Runtime's CPU kernels: they would leave resizes in FP32,
    # and clip weights that FP16 can hold.
    keep_fp32 = [op for op in float16.DEFAULT_OP_BLOCK_LIST if op not in ("Resize", "Max", "Min")]
    model = onnx.load_from_string(graph)
    # It leaves the graph's own casts to float as they are, and so mixes types that must match.
    for node in model.graph.node:
        if node.op_type == "Cast":
            for attribute in node.attribute:
                if attribute.name == "to" and attribute.i == onnx.TensorProto.FLOAT:
                    attribute.i = onnx.TensorProto.FLOAT16
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # One for each weight that rounds to the smallest FP16.
        half = float16.convert_float_to_float16(
            model,
            max_finite_val=65504.0,
            keep_io_types=True,
            check_fp16_ready=False,
            op_block_list=keep_fp32,
        )
    return bytes(half.SerializeToString())


def scratch_size(engine: Any) -> int:
    size = getattr(engine, "device_memory_size_v2", None)
    return int(engine.device_memory_size if size is None else size)


def create_context(engine: Any, scratch: int) -> Any:
    """A context whose activations live at `scratch`; None if TensorRT refuses."""
    if _BEFORE_10:
        context = engine.create_execution_context_without_device_memory()
    else:
        context = engine.create_execution_context(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
    if context is not None and hasattr(context, "set_device_memory"):
        context.set_device_memory(scratch, scratch_size(engine))
    elif context is not None:
        context.device_memory = scratch
    return context
