"""Camera frames in, detections out, on TensorRT. `docs/api.md` lists the public names."""

__version__ = "0.1.0"
