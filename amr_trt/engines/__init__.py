"""TensorRT plans: how they are built, cached and chosen."""
