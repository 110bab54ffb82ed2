"""ROS's messages to a scene's inputs. Any object with their fields will do, as a bag's do."""

from typing import Any

from amr_trt.scene.lens import CameraInfo
from amr_trt.scene.records import Transform
from amr_trt.scene.transforms import TransformBuffer


def camera_info(message: Any) -> CameraInfo:
    """From a `sensor_msgs/CameraInfo`. ROS 1 names its matrices in capitals."""
    k, d, p = (
        tuple(map(float, getattr(message, name if hasattr(message, name) else name.upper())))
        for name in "kdp"
    )
    roi = message.roi
    return CameraInfo(
        message.width,
        message.height,
        k,
        d,
        message.distortion_model,
        p,
        message.header.frame_id,
        (message.binning_x, message.binning_y),
        (roi.x_offset, roi.y_offset, roi.width, roi.height),
    )


def add_transforms(buffer: TransformBuffer, message: Any, static: bool) -> None:
    """From a `tf2_msgs/TFMessage`."""
    for stamped in message.transforms:
        header, t, q = stamped.header, stamped.transform.translation, stamped.transform.rotation
        buffer.add(
            Transform(
                header.frame_id, stamped.child_frame_id, (t.x, t.y, t.z), (q.x, q.y, q.z, q.w)
            ),
            None if static else header.stamp.sec * 10**9 + header.stamp.nanosec,
        )
