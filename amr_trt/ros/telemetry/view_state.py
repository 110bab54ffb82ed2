"""What the live view shows, as the plain values that its page reads. What is stale is left out."""

import base64
import math
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from statistics import median
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from amr_trt.core.errors import FrameError
from amr_trt.core.health import Health, State
from amr_trt.core.results import Result
from amr_trt.ros.link import BoardNews
from amr_trt.ros.names import topic_name
from amr_trt.ros.wiring import Wiring
from amr_trt.scene.events import LidarOutputs, Output, Outputs
from amr_trt.scene.footprint import Footprint
from amr_trt.scene.records import Floats, Objects, Obstacles, Recall

_STALE_S = 1.5
_LATENCIES = 30
_MOST_POINTS = 4000  # Of one kind, from one sensor.
_PEOPLE_TOPIC = "speed_limit/people"
_CAUSES = {
    "none": "Nothing slows the robot.",
    "person": "A person is near.",
    "unseen_person": "A person may still be beside the robot.",
    "object": "Something of a class in `class_ranges_m` is near.",
    "unseen_object": "Something of a class in `class_ranges_m` may still be beside the robot.",
    "recovering": "The limit is rising again.",
    "stale": "Results are missing, or too far apart.",
    "no_scene": "People cannot be placed.",
    "blind": "The robot cannot see.",
    "degraded": "A sensor or a model has a fault.",
    "rung": "The watchdog is saving heat or power.",
    "unknown_limit": "The limit of one of `speed_sources` is not known.",
    "no_watchdog": "The watchdog is silent.",
}

Limits = Mapping[str, tuple[float, str]]  # Each camera's percent, and its cause.


class Drawn(NamedTuple):
    name: str
    jpeg: bytes
    found: Mapping[str, int]  # By label.
    drawn_s: float


def health_state(health: Health | None, board: BoardNews | None, limits: Limits) -> dict[str, Any]:
    parts = [
        {
            "name": part.label,
            "kind": part.kind,
            "state": part.state.value,
            "fault": part.fault.value,
        }
        | {"reason": "" if part.state is State.OK else part.reason, "required": part.required}
        for part in (health.parts if health else ())
    ]
    heat = None
    if health and board:
        heat = {"temp_c": board.temp_c, "watts": board.watts, "reason": board.reason}
        heat |= {"rung": health.order.rung, "hot": health.order.hot}
    return {
        "seeing": health and health.seeing,
        "standby": health and health.standby,
        "parts": parts,
        "heat": heat,
        "limit": _limit(board, limits),
    }


def _limit(board: BoardNews | None, limits: Limits) -> dict[str, Any]:
    """The watchdog's is what Nav2 obeys. Without one, there is only the cameras' own."""
    percent, why = None, "No watchdog runs, and `speed_limit` is off."
    if limits:
        camera = min(limits, key=limits.__getitem__)
        percent, cause = limits[camera]
        why = f"Camera {camera}: " * bool(camera and percent < 100) + _CAUSES.get(cause, cause)
    if not board:
        return {"percent": percent, "why": why + " No watchdog runs." * bool(limits)}
    if not (board.cause.endswith(_PEOPLE_TOPIC) and percent is not None and percent < 100):
        why = _CAUSES.get(board.cause, f"{board.cause} asks for it.")
    return {"percent": board.speed_percent, "why": why}


class Lookout:
    """It observes a pipeline until `close`. Its other methods are for any thread."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring, self._stack = wiring, ExitStack()
        self._pictures: dict[str, Drawn] = {}
        self._outputs: dict[tuple[str, str | None], tuple[Outputs, float]] = {}
        self._sweeps: dict[str, tuple[LidarOutputs, float]] = {}
        self._since_s = monotonic()
        self.period_s = min(1 / each.config.overlay_rate_hz for each in wiring.overlays.values())
        for key, overlay in wiring.overlays.items():
            self._stack.callback(overlay.pictures.subscribe(partial(self._see, topic_name(*key))))
        if wiring.scenes:
            self._stack.callback(wiring.scenes.robot.perceiver.outputs.subscribe(self._hear))

    def close(self) -> None:
        self._stack.close()

    def pictures_since(self, time_s: float) -> list[Drawn]:
        return [picture for picture in [*self._pictures.values()] if picture.drawn_s > time_s]

    def tiles(self) -> list[dict[str, Any]]:
        """One for each camera and each of its models."""
        tiles, now_s = [], monotonic()
        for model, lane in self._wiring.pipeline.lanes.items():
            for route in lane.routes:
                camera = route.camera.name
                picture = self._pictures.get(name := topic_name(camera, model))
                age_s = now_s - (picture.drawn_s if picture else self._since_s)
                stale = age_s > _STALE_S + self.period_s
                recent_ms = [ns / 1e6 for ns in [*route.latencies_ns][-_LATENCIES:] if not stale]
                tiles.append(
                    {"name": name, "camera": camera, "model": model or lane.model.name}
                    | {"age_s": age_s, "stale": stale, "paused": route.paused}
                    | {"found": [*picture.found.items()] if picture and not stale else []}
                    | {"results": route.counts.delivered + route.counts.reused, "at_s": now_s}
                    | {"latency_ms": recent_ms and [median(recent_ms), max(recent_ms)]}
                    | {"precision": self._wiring.pipeline.precision(lane)}
                    | {"masked": bool(self._wiring.overlays[camera, model].masking)}
                )
        cameras = [camera.name for camera in self._wiring.pipeline.config.cameras]
        return sorted(tiles, key=lambda tile: cameras.index(tile["camera"]))

    def limits(self) -> Limits:
        scenes = self._wiring.scenes
        return {
            camera: topics.robot.perceiver.speed_explained(camera)
            for camera, topics in (scenes.cameras.items() if scenes else ())
            if topics.config.speed_limit
        }

    def from_above(self) -> dict[str, Any] | None:
        """All is in the base frame. Clouds are x and y in centimetres, as int16 in base64."""
        scenes = self._wiring.scenes
        configs = [topics.config for topics in scenes.cameras.values()] if scenes else []
        configs = [c for c in configs if c.places_objects or c.free_space] or (
            configs if scenes and scenes.lidars else []
        )
        if not configs:
            return None
        clouds: list[tuple[str, Floats]] = []
        objects = []
        for outputs, heard_s in [*self._outputs.values()]:
            if monotonic() - heard_s < _STALE_S:
                clouds += self._clouds(outputs)
                with suppress(FrameError):
                    objects += self._objects(outputs, outputs.objects) if outputs.objects else []
        for swept, heard_s in [*self._sweeps.values()]:
            with suppress(FrameError):
                clouds += self._lidar_clouds(swept) if monotonic() - heard_s < _STALE_S else []
        return {
            "range_m": max(config.max_range_m for config in configs),
            "robot": _packed(Footprint(configs[0].footprint, configs[0].robot_radius_m).corners_m),
            "clouds": [(kind, _packed(points_m)) for kind, points_m in clouds],
            "objects": objects,
        }

    def _see(self, name: str, result: Result, jpeg: bytes) -> None:
        found = Counter(result.labels[number] for number in result.detections.classes.tolist())
        self._pictures[name] = Drawn(name, jpeg, found, monotonic())

    def _hear(self, output: Output) -> None:
        if isinstance(output, Outputs):
            if output.obstacles:  # They are the camera's, whichever of its detectors brings them.
                marks = replace(output, objects=None, scan=None)
                self._outputs[output.camera, None] = marks, monotonic()
            self._outputs[output.camera, output.model] = (
                replace(output, obstacles=None),
                monotonic(),
            )
        elif isinstance(output, LidarOutputs):
            self._sweeps[output.lidar] = output, monotonic()

    def _clouds(self, outputs: Outputs) -> list[tuple[str, Floats]]:
        """The first point of `rays` is their sensor."""
        clouds, view = [], outputs.view
        if view and (found := outputs.obstacles):
            pose = view.base_from_level if view.config.camera_xyz_m else view.mount
            ends_m = _moved(pose, np.vstack([np.zeros(3), found.ray_ends_m]))
            clouds += [("rays", ends_m), *_marks(pose, found)]
        if view and (scan := outputs.scan):
            turns_rad = scan.angle_min_rad + scan.angle_step_rad * np.arange(len(scan.ranges_m))
            ranges_m = np.nan_to_num(scan.ranges_m, nan=0, posinf=scan.range_max_m)
            ends_m = np.stack([np.cos(turns_rad), np.sin(turns_rad), 0 * turns_rad], -1)
            ends_m = _moved(view.base_from_level, ends_m * ranges_m[:, None])
            origin_m = view.base_from_level[:3, 3]
            clouds += [("rays", np.vstack([origin_m, ends_m]))]
            clouds += [("seen", ends_m[np.isfinite(scan.ranges_m)])]
        return clouds

    def _lidar_clouds(self, outputs: LidarOutputs) -> list[tuple[str, Floats]]:
        """Its points that are not ground, and its marks."""
        if not (sweep := outputs.sweep):
            return []
        clouds = [("lidar", sweep.points_m)]
        if found := outputs.obstacles:
            pose = self._pose(sweep.frame_id, found.frame_id, outputs.stamp_ns, mount=True)
            clouds += _marks(pose, found)
        return clouds

    def _pose(self, base: str, frame_id: str, stamp_ns: int, mount: bool = False) -> Floats:
        assert self._wiring.scenes
        transforms = self._wiring.scenes.robot.perceiver.transforms
        return np.eye(4) if frame_id == base else transforms.lookup(base, frame_id, stamp_ns, mount)

    def _objects(self, outputs: Outputs, objects: Objects) -> list[dict[str, Any]]:
        assert self._wiring.scenes
        base = self._wiring.scenes.cameras[outputs.camera].config.base_frame
        pose = self._pose(base, objects.frame_id, outputs.stamp_ns)
        moves = objects.velocities_mps
        moves = np.zeros_like(objects.centres_m) if moves is None else np.nan_to_num(moves)
        places, moves = _moved(pose, objects.centres_m).tolist(), (moves @ pose[:3, :3].T).tolist()
        return [
            {"label": label, "at_m": at[:2], "velocity_mps": move[:2]}
            for label, at, move in zip(objects.labels, places, moves, strict=True)
            if math.isfinite(sum(at))
        ]


def _marks(pose: Floats, found: Obstacles) -> list[tuple[str, Floats]]:
    points_m, seen = _moved(pose, found.points_m), found.recalls == Recall.SEEN
    return [("remembered", points_m[~seen]), ("seen", points_m[seen])]


def _moved(pose: Floats, points_m: Floats) -> Floats:
    return np.asarray(points_m @ pose[:3, :3].T + pose[:3, 3])


def _packed(points_m: Floats) -> str:
    some_m = points_m[:: len(points_m) // _MOST_POINTS + 1, :2]
    return base64.b64encode(np.rint(100 * some_m).clip(-3e4, 3e4).astype("<i2").tobytes()).decode()
