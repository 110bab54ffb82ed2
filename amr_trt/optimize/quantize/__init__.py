"""An INT8 model that is held to the accuracy of its FP32 original."""
