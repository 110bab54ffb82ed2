"""Nodes, parameters and messages. `amr_trt.ros.perception.Perception` is the way in."""
