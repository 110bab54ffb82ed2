"""DETR as a static ONNX graph, straight from its safetensors, so that users need no PyTorch."""

from amr_trt.model.detr.graph import build_graph

__all__ = ["build_graph"]
