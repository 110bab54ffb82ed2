"""The TensorRT back end. Its modules load GPU libraries, so import them only when needed."""
