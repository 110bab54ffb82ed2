"""Typed messages, built the usual way. The benchmark times these, and tests compare with them."""

import array
from collections.abc import Sequence
from typing import Any

from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import CompressedImage, Image
from vision_msgs.msg import Detection2D, Detection2DArray, ObjectHypothesisWithPose

from amr_trt.core.image import Bytes
from amr_trt.core.results import Detections, Named


def serialized(message: Any) -> bytes:
    return bytes(serialize_message(message))


def image_message(bgr: Bytes) -> Image:
    height, width = bgr.shape[:2]
    message = Image(height=height, width=width, encoding="bgr8", step=3 * width)
    message.header.frame_id = "camera"
    message.data = array.array("B", bgr.tobytes())
    return message


def jpeg_message(jpeg: bytes) -> CompressedImage:
    message = CompressedImage(format="jpeg", data=array.array("B", jpeg))
    message.header.frame_id = "camera"
    return message


def bridged(message: Image) -> Bytes:
    from cv_bridge import CvBridge

    # Asking for the encoding that it already has would only add a copy.
    encoding = "passthrough" if message.encoding == "bgr8" else "bgr8"
    bgr: Bytes = CvBridge().imgmsg_to_cv2(message, encoding)
    return bgr


def through_cv_bridge(bgr: Bytes) -> Bytes:
    """To a message and back."""
    from cv_bridge import CvBridge

    return bridged(CvBridge().cv2_to_imgmsg(bgr, "bgr8"))


def detections_message(header: Any, found: Detections, labels: Sequence[str]) -> Detection2DArray:
    message = Detection2DArray(header=header)
    for label, score, (x1, y1, x2, y2) in found.named(labels):
        detection, result = Detection2D(header=header), ObjectHypothesisWithPose()
        result.hypothesis.class_id, result.hypothesis.score = label, score
        detection.results.append(result)
        box = detection.bbox
        box.center.position.x, box.center.position.y = (x1 + x2) / 2, (y1 + y2) / 2
        box.size_x, box.size_y = x2 - x1, y2 - y1
        message.detections.append(detection)
    return message


def read_detections(message: bytes) -> list[Named]:
    """Each label, score and corners, as rclpy's own deserializer sees them."""
    found = []
    for detection in deserialize_message(message, Detection2DArray).detections:
        box, best = detection.bbox, detection.results[0].hypothesis
        x, y, dx, dy = box.center.position.x, box.center.position.y, box.size_x / 2, box.size_y / 2
        found.append(Named(best.class_id, best.score, [x - dx, y - dy, x + dx, y + dy]))
    return found
