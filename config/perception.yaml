# One camera on the topic `image`, and one model. docs/configuration.md has every key.
# `/**/` makes a section apply in any namespace.

/**/preprocess:
  ros__parameters:
    rotation: auto  # Or 0, 90, 180 or 270 degrees clockwise.
    max_rate_hz: 0.0  # 0 takes every frame that there is time for.
    deadline_ms: 0.0  # Drop a frame that has been here longer than this; 0 never does.
    timeout_s: 2.0  # A camera that is silent for longer is stale. docs/health.md has the rest.

/**/inference:
  ros__parameters:
    model: detr-resnet-50
    backend: auto
    precision: fp16
    # int8_model: /models/int8/model.yaml  # From `amr-trt quantize`, for the watchdog to swap in.

/**/postprocess:
  ros__parameters:
    # These can change while the nodes run.
    score: auto  # Or a number. It is 0.25, or 0.1 for owlvit.
    iou: 0.65
    # classes: [person, bicycle]
    # class_scores: [person=0.2]
    # prompts: [forklift, pallet=wooden pallet]  # For `model: owlvit`.

    # For Nav2. docs/nav2.md has the rest.
    # track: true
    # detections_3d: true
    # obstacles: true
    # speed_limit: true

    # For docking. docs/tags.md has the rest.
    # tags: tag36h11
    # tag_size_m: 0.16
