"""What runs a model: TensorRT on the GPU, and its reference on the CPU."""
