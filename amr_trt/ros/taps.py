"""Where the incident recorder listens to a pipeline. It adds no subscription of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rclpy.node import Node
from rclpy.serialization import serialize_message

from amr_trt.ros.names import topic_name
from amr_trt.ros.wiring import Wiring
from amr_trt.sources.bags.message import Topic
from amr_trt.sources.bags.ring import Ring
from amr_trt.sources.pack import DETECTIONS
from amr_trt.sources.unpack import CAMERA_INFO, COMPRESSED_IMAGE, IMAGE, TF

_SCENE_INPUTS = {"CameraInfo": CAMERA_INFO, "TFMessage": TF}


def tap(ring: Ring, wiring: Wiring, preprocess: Node, postprocess: Node) -> None:
    # Cameras that share a topic must not give the bag each frame twice.
    for name, intake in {i.name: i for i in wiring.intakes if not i.config.source}.items():
        intake.tap = _images(ring, name)
        intake.landed_tap = partial(ring.add_copy, Topic(name, IMAGE))
    for intake in (intake for intake in wiring.intakes if intake.config.source):
        name = preprocess.resolve_topic_name(topic_name(intake.config.name, "image"))
        intake.feed.tap = partial(ring.add_frame, Topic(name, IMAGE))
    for (_, model), outlet in wiring.outlets.items():
        masks = wiring.pipeline.lanes[model].model.masks
        outlet.tap = _results(ring, IMAGE if masks else DETECTIONS)
    for scene in wiring.scenes.values():
        if depth := scene.inputs.get("depth"):
            scene.depth_tap = _images(ring, depth)
    for subscription in postprocess.subscriptions:
        if type := _SCENE_INPUTS.get(subscription.msg_type.__name__):
            topic = Topic(subscription.topic_name, type)
            subscription.callback = _recording(ring, topic, subscription.callback)


def _images(ring: Ring, name: str) -> Callable[[bytes, bool], None]:
    raw, packed = Topic(name, IMAGE), Topic(name, COMPRESSED_IMAGE)
    return lambda message, compressed: ring.add(packed if compressed else raw, message)


def _results(ring: Ring, type: str) -> Callable[[str, bytes], None]:
    return lambda name, message: ring.add(Topic(name, type), message)


def _recording(ring: Ring, topic: Topic, callback: Callable[[Any], None]) -> Callable[[Any], None]:
    def receive(message: Any) -> None:
        callback(message)
        subject: tuple[str, ...] | None = () if topic.type == CAMERA_INFO else None
        if topic.name.endswith("/tf_static"):
            subject = tuple(each.child_frame_id for each in message.transforms)
        ring.add(topic, serialize_message(message), subject)

    return receive
