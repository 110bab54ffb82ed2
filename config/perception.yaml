# One camera on the topic `image`, and one model. docs/configuration.md has every key.
# `/**/` makes a section apply in any namespace.

/**/preprocess:
  ros__parameters:
    rotation: 0  # Degrees clockwise that turn the image upright.
    max_rate_hz: 0.0  # 0 takes every frame that there is time for.
    deadline_ms: 0.0  # Drop a frame that has been here longer than this; 0 never does.

/**/inference:
  ros__parameters:
    model: detr-resnet-50
    backend: auto
    precision: fp16

/**/postprocess:
  ros__parameters:
    # These can change while the nodes run.
    score: 0.25
    iou: 0.65
    # classes: [person, bicycle]
