"""What a robot's drivers would publish of a rendered scene, and readers for what comes back."""

import array
from dataclasses import replace

import numpy as np
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CameraInfo, Image
from tf2_msgs.msg import TFMessage

from amr_trt.ros.names import topic_name
from amr_trt.ros.scene.messages import stamped, transform_message
from support.robot import image_message

_RANDOM = np.random.default_rng(0)


class Drivers:
    def __init__(self, node, camera, name="", encoding="16UC1", tf="/tf"):
        self._info, self._encoding = camera.info, encoding
        self.image, self.depth = (
            node.create_publisher(Image, topic_name(name, topic), 1) for topic in ("image", "depth")
        )
        self.info = node.create_publisher(CameraInfo, topic_name(name, "camera_info"), 1)
        self.tf = node.create_publisher(TFMessage, tf, 100)
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        static = node.create_publisher(TFMessage, f"{tf}_static", latched)
        static.publish(TFMessage(transforms=[transform_message(camera.mount, 0)]))

    def send(self, shot, picture=None):
        """Odometry, CameraInfo, the image (`shot.picture`, unless given), and depth."""
        noise = _RANDOM.uniform(1, 1.001, shot.depth_m.shape)  # A real camera never repeats.
        info = self._info
        values = replace(shot, depth_m=shot.depth_m * noise).depth(self._encoding).values
        self.tf.publish(TFMessage(transforms=[transform_message(shot.odometry, shot.stamp_ns)]))
        calibration = CameraInfo(width=info.width, height=info.height, k=info.k, p=info.p)
        calibration.distortion_model, calibration.d = info.distortion_model, list(info.d)
        depth = Image(width=values.shape[1], height=len(values), encoding=self._encoding)
        depth.step, depth.data = values[0].nbytes, array.array("B", values.tobytes())
        image = image_message(shot.picture if picture is None else picture)
        for topic, message in ((self.info, calibration), (self.image, image), (self.depth, depth)):
            topic.publish(stamped(message, shot.stamp_ns, info.frame_id))


def points_in(cloud):
    return np.frombuffer(cloud.data, np.float32).reshape(cloud.width, cloud.point_step // 4)


def stamp_of(message):
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
