"""Where one camera's scene is published."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any

from nav_msgs.msg import OccupancyGrid
from rclpy.node import Node
from rclpy.publisher import Publisher
from sensor_msgs.msg import LaserScan, PointCloud2
from vision_msgs.msg import Detection3DArray
from visualization_msgs.msg import MarkerArray

from amr_trt.core.observers import Observers
from amr_trt.ros.names import topic_name
from amr_trt.ros.scene.messages import (
    markers_message,
    pack_grid,
    pack_objects,
    pack_scan,
    velocities_message,
)
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.events import Outputs
from amr_trt.sensors.lidar.messages import pack_cloud

_MARKERS_PERIOD_S = 0.2  # They are typed, and so take longer than all the rest.
_EACH_DETECTORS = "detections_3d", "velocities", "markers"


class Publishers:
    def __init__(
        self,
        node: Node,
        camera: str,
        config: SceneConfig,
        numeric: bool = False,
        further: Sequence[str] = (),
    ) -> None:
        """If `numeric`, class numbers go out, and `sent` still gets labels. The scene's `further`
        detectors each have their 3D boxes under their own name."""
        self._node, self._numeric, self._further = node, numeric, further
        moving = config.detections_3d and config.track and config.odom_frame
        # Not `scan`, which is the lidar's on most robots.
        topics = {
            "obstacles": (PointCloud2, config.obstacles),
            "clearing": (PointCloud2, config.obstacles),
            "wipe": (PointCloud2, config.obstacles),
            "floor_scan": (LaserScan, config.free_space and config.scan),
            "floor_grid": (OccupancyGrid, config.free_space and config.grid),
            "detections_3d": (Detection3DArray, config.detections_3d),
            "velocities": (PointCloud2, moving),
            "markers": (MarkerArray, config.detections_3d),
        }
        for model in further:
            topics |= {f"{model}/{name}": topics[name] for name in _EACH_DETECTORS}
        self._to = {
            name: node.create_publisher(kind, topic_name(camera, name), 1)
            for name, (kind, wanted) in topics.items()
            if wanted
        }
        self._markers_due_s: dict[str, float] = {}
        self.sent: Observers[[Publisher, Any]] = Observers()  # Each message but the markers.

    def publish(self, outputs: Outputs) -> None:
        """What stops the robot goes first. What nobody reads is not packed."""
        sent, own = [], f"{outputs.model}/" * (outputs.model in self._further)
        for name, pack in self._messages(outputs):
            publisher = self._to[own + name if name in _EACH_DETECTORS else name]
            if not (self.sent or publisher.get_subscription_count()):
                continue
            sent.append((publisher, message := pack()))
            if self._numeric and name == "detections_3d" and (named := outputs.objects):
                numbers = [str(named.names.index(label)) for label in named.labels]
                message = pack_objects(replace(named, labels=numbers), outputs.stamp_ns)
            publisher.publish(message)
        if objects := outputs.objects:
            markers = self._to[own + "markers"]
            if monotonic() >= self._markers_due_s.get(own, 0) and markers.get_subscription_count():
                self._markers_due_s[own] = monotonic() + _MARKERS_PERIOD_S
                markers.publish(markers_message(objects, outputs.stamp_ns))
        for publisher, message in sent:
            self.sent.notify(publisher, message)

    def close(self) -> None:
        for publisher in self._to.values():
            self._node.destroy_publisher(publisher)

    @staticmethod
    def _messages(outputs: Outputs) -> Iterator[tuple[str, Callable[[], bytes]]]:
        stamp_ns = outputs.stamp_ns
        if found := outputs.obstacles:
            clouds = found.points_m, found.ring_m, found.ray_ends_m
            for name, cloud in zip(("obstacles", "wipe", "clearing"), clouds, strict=True):
                yield name, partial(pack_cloud, found.in_frame(cloud), stamp_ns, found.frame_id)
        if outputs.scan:
            yield "floor_scan", partial(pack_scan, outputs.scan, stamp_ns)
        if outputs.grid:
            yield "floor_grid", partial(pack_grid, outputs.grid, stamp_ns)
        if objects := outputs.objects:
            yield "detections_3d", partial(pack_objects, objects, stamp_ns)
            if (velocities := objects.velocities_mps) is not None:
                yield "velocities", partial(velocities_message, objects, velocities, stamp_ns)
