"""Where two models, precisions or back ends differ: in detections, and layer by layer."""
