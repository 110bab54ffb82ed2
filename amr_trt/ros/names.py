"""How cameras and models name their topics and parameters."""

from importlib import import_module
from typing import Any

from rclpy.node import Node

from amr_trt.core.sensor import CameraConfig
from amr_trt.sensors.camera.messages import base_topic


def topic_name(*parts: str) -> str:
    """The only camera, or the only model, has no name, and so adds no part."""
    return "/".join(filter(None, parts))


def reading_topic(camera: CameraConfig) -> str:
    """Before any remapping."""
    return camera.topic or topic_name(camera.name, "image")


def is_remapped(node: Node, topic: str) -> bool:
    return bool(node.resolve_topic_name(topic) != node.resolve_topic_name(topic, only_expand=True))


def camera_info_topic(node: Node, camera: str, image_topic: str) -> str:
    """Unless it is remapped, beside the resolved image topic, as with image_transport."""
    own = topic_name(camera, "camera_info")
    if not image_topic or is_remapped(node, own):
        return own
    return f"{base_topic(image_topic).rpartition('/')[0]}/camera_info"


def message_class(type: str) -> Any:
    """From a name such as `sensor_msgs/msg/Image`."""
    module, _, name = type.rpartition("/")
    return getattr(import_module(module.replace("/", ".")), name)
