"""What one camera's scene gives, and from what. The table serves parameters and flags alike."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from amr_trt.core.errors import UserError
from amr_trt.core.options import AUTO, Auto, options_of, setting
from amr_trt.scene.tracking.config import ReuseConfig

_MOST_RANGE_M = 50


@dataclass(frozen=True)
class SceneConfig:
    track: bool = setting(False, "Give each detection a stable ID.")
    detections_3d: bool = setting(False, "Give 3D boxes, and with `track` their velocities.")
    obstacles: bool = setting(False, "Give obstacle points, and the rays that clear them.")
    speed_limit: bool = setting(False, "Give a speed limit that falls as a person comes near.")
    floor_model: str = setting(
        "",
        "The name in `models` of the segmentation model that turns free space on. If you run a "
        "single model, any value here selects it.",
    )
    floor_classes: tuple[str, ...] = setting(
        (), "The floor model's labels that mean floor. If empty, they are `floor` and `drivable`."
    )
    scan: bool = setting(True, "Give free space as a scan.")
    grid: bool = setting(True, "Give free space as a grid.")
    object_model: str = setting(
        "", "The detector that feeds 3D boxes, obstacles and the speed limit. If empty, the first."
    )
    object_models: tuple[str, ...] = setting(
        (), "Several detectors that feed them together. The scene needs results from each."
    )
    depth: bool = setting(False, "Use a depth image that is aligned to the colour image.")
    depth_model: str = setting(
        "", "The name in `models` of a metric depth model, for a camera that has no depth."
    )
    depth_tolerance_ms: float = setting(
        20.0, "How far a depth image's stamp may be from its colour image's.", between=(0, 500)
    )
    lidar_tolerance_ms: float = setting(
        120.0, "How far a sweep's time may be from the image that it ranges.", between=(0, 500)
    )
    lidar_keep_s: float = setting(
        30.0,
        "The longest that a lidar follows a person whom the camera no longer sees; 0 for never.",
        between=(0, 600),
    )
    calibration: str = setting("", "A camera_calibration YAML file, in place of `camera_info`.")
    rectified: bool | Auto = setting(  # noqa: RUF009
        AUTO, "Whether the image is rectified. With `auto`, it is if its topic is `image_rect*`."
    )
    base_frame: str = setting("base_footprint", "The robot's frame, with z up.")
    odom_frame: str = setting(
        "odom",
        "The frame that stands still. Make it empty if there is none: no obstacle is then "
        "remembered, and 3D boxes are in `base_frame` and have no velocity.",
    )
    floor_z_m: float = setting(
        0.0,
        "The floor's z in `base_frame`. With that frame at the axle, it is minus a wheel's radius.",
        between=(-10, 10),
    )
    camera_xyz_m: tuple[float, ...] = setting(
        (), "The camera's place in `base_frame`. If empty, TF gives its pose.", between=(-100, 100)
    )
    camera_rpy_deg: tuple[float, ...] = setting(
        (),
        "The camera's roll, pitch (down) and yaw (left). With all at 0, it looks along x.",
        between=(-360, 360),
    )
    ignore_polygons: tuple[str, ...] = setting(
        (),
        "The parts of the image that show the robot itself, each as 'x,y x,y x,y' in shares of "
        "the width and the height.",
    )
    max_range_m: float = setting(6.0, "The reach of free space and obstacles.", between=(1, 30))
    resolution_m: float = setting(0.05, "The side of the costmap's cell.", between=(0.02, 0.5))
    obstacle_classes: tuple[str, ...] = setting(
        (), "The labels whose boxes are marked where depth does not show them. If empty, all."
    )
    min_height_m: float = setting(
        0.1, "What depth shows to be lower than this counts as floor.", between=(0.01, 2)
    )
    max_height_m: float = setting(
        2.0, "The robot's height. Nothing above it is an obstacle.", between=(0.1, 20)
    )
    memory_m: float = setting(
        10.0, "An unseen mark goes after this much driving; 0 remembers nothing.", between=(0, 100)
    )
    mover_classes: tuple[str, ...] = setting(
        (), "The labels that move, besides people. If empty, forklifts, road vehicles and animals."
    )
    keep_movers_s: float = setting(
        10.0, "An unseen person or mover is forgotten after this time.", between=(0, 600)
    )
    footprint: str = setting(
        "", "The robot's outline in `base_frame`, as Nav2 writes it: '[[x, y], ...]'."
    )
    robot_radius_m: float = setting(
        0.1, "The robot's radius, if it has no `footprint`.", between=(0.01, 10)
    )
    people_classes: tuple[str, ...] = setting(
        ("person",), "The labels that mean a person, and so slow the robot."
    )
    people_near_m: float = setting(
        1.0, "The limit is lowest with a person within this range.", between=(0, _MOST_RANGE_M)
    )
    people_far_m: float = setting(
        4.0, "A person beyond this range sets no limit.", between=(0.1, _MOST_RANGE_M)
    )
    class_ranges_m: tuple[str, ...] = setting(
        (), "Labels that slow the robot by near and far ranges of their own, as in 'forklift=2:8'."
    )
    ignore_rear_when_forward: bool = setting(
        False, "What a rear camera sees does not slow a robot that drives straight ahead."
    )
    people_min_percent: float = setting(
        15.0, "The lowest limit. It cannot be 0, which Nav2 reads as no limit.", between=(1, 100)
    )
    people_hold_s: float = setting(1.0, "How long a limit outlasts its person.", between=(0, 60))
    people_recover_s: float = setting(
        3.0, "How long the limit takes to climb from its lowest to 100%.", between=(0.1, 600)
    )
    people_stale_s: float = setting(
        0.5,
        "With no result from a detector for this long, the limit is at its lowest. Keep it above "
        "the slowest detector's period plus its latency.",
        between=(0.05, 10),
    )

    def __post_init__(self) -> None:
        for key in ("base_frame", "odom_frame"):  # tf2 refuses ROS 1's leading slash.
            object.__setattr__(self, key, getattr(self, key).lstrip("/"))
        for key, parts in (("camera_xyz_m", "x, y, z"), ("camera_rpy_deg", "roll, pitch, yaw")):
            if (count := len(getattr(self, key))) not in (0, 3):
                raise UserError(f"`{key}` has {count} numbers; expected [{parts}].")
        if self.camera_rpy_deg and not self.camera_xyz_m:
            raise UserError("`camera_rpy_deg` is set without `camera_xyz_m`. Set both.")
        for low, high in (("min_height_m", "max_height_m"), ("people_near_m", "people_far_m")):
            if getattr(self, low) >= getattr(self, high):
                raise UserError(f"`{low}` is not below `{high}`. Correct one of them.")
        if self.speed_limit and not self.people_classes:
            raise UserError("`people_classes` is empty, so nobody would slow the robot. Name one.")
        if not self.base_frame:
            raise UserError("`base_frame` is empty. Name the robot's frame.")
        if self.depth and self.depth_model:
            raise UserError("`depth_model` is set for a camera that has `depth`. Keep one of them.")
        _parse_ranges(self.class_ranges_m)

    @cached_property
    def slowing(self) -> dict[str, tuple[float, float]]:
        """The near and the far range of each label that slows the robot."""
        people = dict.fromkeys(self.people_classes, (self.people_near_m, self.people_far_m))
        return people | _parse_ranges(self.class_ranges_m)

    @property
    def has_depth(self) -> bool:
        return self.depth or bool(self.depth_model)

    @property
    def free_space(self) -> bool:
        return bool(self.floor_model) and (self.scan or self.grid)

    @property
    def places_objects(self) -> bool:
        return self.detections_3d or self.obstacles or self.speed_limit

    @property
    def remembers(self) -> bool:
        return (self.obstacles or self.speed_limit) and bool(self.odom_frame and self.memory_m)

    def bounded(self, reuse: ReuseConfig) -> ReuseConfig:
        """Only an inference renews what is placed, so one must come in time."""
        if not self.places_objects:
            return reuse
        return replace(reuse, max_reuse_ms=min(reuse.max_reuse_ms, 500 * self.people_stale_s))

    @property
    def enabled(self) -> bool:
        return self.track or self.free_space or self.places_objects


def _parse_ranges(entries: tuple[str, ...]) -> dict[str, tuple[float, float]]:
    ranges: dict[str, tuple[float, float]] = {}
    for entry in entries:
        label, _, numbers = (part.strip() for part in entry.rpartition("="))
        try:
            near_m, far_m = map(float, re.split(r"[\s:,]+", numbers))
        except ValueError:
            near_m = far_m = 0.0
        if not (label and 0 <= near_m < far_m <= _MOST_RANGE_M):
            raise UserError(
                f"`class_ranges_m` has {entry[:60]!r}; expected a label, its near range and a "
                f"larger far range of at most {_MOST_RANGE_M} m, such as forklift=2:8."
            )
        if ranges.setdefault(label, (near_m, far_m)) != (near_m, far_m):
            raise UserError(f"`class_ranges_m` has `{label}` twice. Remove one.")
    return ranges


SCENE_OPTIONS = options_of(SceneConfig)
