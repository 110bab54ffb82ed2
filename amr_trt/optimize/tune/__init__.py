"""`amr-trt tune`: the fastest way to build a model that still finds the same things."""
