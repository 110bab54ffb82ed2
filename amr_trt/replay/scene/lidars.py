"""What a bag's lidars add to each camera's frames: marks, problems, and points to draw."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from amr_trt.replay.scene.stored import mark_keys
from amr_trt.scene.events import LidarOutputs, Output
from amr_trt.scene.lidars import sweep_to_level
from amr_trt.scene.records import Floats, Recall
from amr_trt.scene.sweeps.records import FilteredSweep
from amr_trt.scene.transforms import TransformBuffer, moved
from amr_trt.scene.view import View
from amr_trt.sensors.lidar.config import LidarConfig


class LatestSweeps:
    """What each lidar last gave. Subscribe `hear` to the perceiver's outputs."""

    def __init__(self, lidars: Mapping[str, LidarConfig], transforms: TransformBuffer) -> None:
        self.lidars, self._transforms = lidars, transforms
        self._latest: dict[str, LidarOutputs] = {}
        self._first_ns: int | None = None

    def hear(self, output: Output) -> None:
        if isinstance(output, LidarOutputs):
            self._latest[output.lidar] = output

    def problems(self, stamp_ns: int) -> list[str]:
        """For which the nodes would count the robot as blind."""
        self._first_ns = stamp_ns if self._first_ns is None else self._first_ns
        found = []
        for name, config in self.lidars.items():
            last = self._latest.get(name)
            silent_s = abs(stamp_ns - (last.stamp_ns if last else self._first_ns)) / 1e9
            if config.required and silent_s > config.timeout_s:
                last_seen = f" The last is stamped {silent_s:.1f} s from it." * bool(last)
                found.append(
                    f"No sweep of {config.topic} is within `lidar_timeout_s` of the frame."
                    f"{last_seen} Check that the lidar sends, and uses the camera's clock."
                )
            elif config.required and last and last.blindness:
                found.append(f"{config.topic}: {last.blindness.reason}")
        return found

    def keys(self, view: View, stamp_ns: int) -> dict[str, Any]:
        """The lidars' marks from above. With `obstacles` off, their points stand in for those."""
        config, places, recalls = view.config, [], []
        for outputs, sweep, pose in self._fresh(view, stamp_ns):
            if marks := outputs.obstacles:
                mount = self._transforms.lookup(
                    sweep.frame_id, marks.frame_id, sweep.stamp_ns, True
                )
                places.append(moved(pose @ mount, marks.points_m))
                recalls.append(marks.recalls)
            else:
                points_m = moved(pose, sweep.points_m)
                near = np.hypot(*points_m[:, :2].T) <= config.max_range_m
                places.append(points_m[near & (points_m[:, 2] <= config.max_height_m)])
                recalls.append(np.full(len(places[-1]), Recall.SEEN))
        if not places:
            return {}
        marks_m = np.concatenate(places)[:, :2]
        return {"lidar": mark_keys(marks_m, np.concatenate(recalls), config.resolution_m)}

    def dots(self, view: View, stamp_ns: int) -> Floats:
        """N x 3, the farthest first: the column, the row and the range of each point in view."""
        clouds = [moved(pose, sweep.points_m) for _, sweep, pose in self._fresh(view, stamp_ns)]
        x_m, y_m, z_m = np.concatenate([np.empty((0, 3)), *clouds]).T
        index, inside = view.floor_pixels(x_m, y_m, z_m)
        dots = np.column_stack([*np.divmod(index, view.lens.width)[::-1], np.hypot(x_m, y_m)])
        return np.asarray(dots[inside][np.argsort(-dots[inside, 2])], np.float32)

    def _fresh(self, view: View, stamp_ns: int) -> list[tuple[LidarOutputs, FilteredSweep, Floats]]:
        """With the way from each sweep's frame to the camera's level one."""
        return [
            (outputs, sweep, pose)
            for name, outputs in self._latest.items()
            if (sweep := outputs.sweep)
            if abs(stamp_ns - sweep.stamp_ns) / 1e9 <= self.lidars[name].timeout_s
            if (pose := sweep_to_level(self._transforms, view, sweep, stamp_ns)) is not None
        ]
