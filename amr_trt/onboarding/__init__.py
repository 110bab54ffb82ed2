"""`amr-trt init`: what a robot has, and the first files for it and for a new model."""
