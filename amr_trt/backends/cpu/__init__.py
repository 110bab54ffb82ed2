"""The reference back end, on ONNX Runtime."""
