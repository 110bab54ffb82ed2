"""Measurements, and the demo.

`suite` is `amr-trt bench`. It times the pipeline in this process with `rig` and `stress`, and in
another with `topics` and `scene`. `live` is `amr-trt replay --live`.
"""
