"""What one camera's scene gives, and from what. The table serves parameters and flags alike."""

from dataclasses import dataclass, replace

from amr_trt.core.errors import UserError
from amr_trt.core.options import Option
from amr_trt.scene.tracking.config import ReuseConfig


@dataclass(frozen=True)
class SceneConfig:
    track: bool = False
    detections_3d: bool = False
    obstacles: bool = False
    speed_limit: bool = False
    floor_model: str = ""
    floor_classes: tuple[str, ...] = ()
    scan: bool = True
    grid: bool = True
    object_model: str = ""
    depth: bool = False
    depth_tolerance_ms: float = 20.0
    calibration: str = ""
    rectified: bool = False
    base_frame: str = "base_footprint"
    odom_frame: str = "odom"
    floor_z_m: float = 0.0
    camera_xyz_m: tuple[float, ...] = ()
    camera_rpy_deg: tuple[float, ...] = ()
    ignore_polygons: tuple[str, ...] = ()
    max_range_m: float = 6.0
    resolution_m: float = 0.05
    obstacle_classes: tuple[str, ...] = ()
    min_height_m: float = 0.1
    max_height_m: float = 2.0
    memory_m: float = 10.0
    mover_classes: tuple[str, ...] = ()
    keep_movers_s: float = 10.0
    footprint: str = ""
    robot_radius_m: float = 0.1
    people_classes: tuple[str, ...] = ("person",)
    people_near_m: float = 1.0
    people_far_m: float = 4.0
    people_min_percent: float = 15.0
    people_hold_s: float = 1.0
    people_recover_s: float = 3.0
    people_stale_s: float = 0.5

    def __post_init__(self) -> None:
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


def _option(key: str, kind: type, help: str, *between: float) -> tuple[str, Option]:
    default = getattr(SceneConfig, key)
    limits = (between[0], between[1]) if between else None
    return key, Option(kind, default, help, between=limits, many=isinstance(default, tuple))


SCENE_OPTIONS = dict(
    [
        _option("track", bool, "Give each detection a stable ID."),
        _option("detections_3d", bool, "Give 3D boxes, and with `track` their velocities."),
        _option("obstacles", bool, "Give obstacle points, and the rays that clear them."),
        _option("speed_limit", bool, "Give a speed limit that falls as a person comes near."),
        _option("floor_model", str, "The segmentation model that turns free space on."),
        _option("floor_classes", str, "Its labels for floor; empty for floor or drivable."),
        _option("scan", bool, "Give free space as a scan."),
        _option("grid", bool, "Give free space as a grid."),
        _option("object_model", str, "The detector to place in 3D; empty for the first."),
        _option("depth", bool, "Use depth that is aligned to the image."),
        _option("depth_tolerance_ms", float, "Between a depth's stamp and its image's.", 0, 500),
        _option("calibration", str, "A camera_calibration YAML file, in place of camera_info."),
        _option("rectified", bool, "The image is rectified: use P, and no distortion."),
        _option("base_frame", str, "The robot's frame, with z up."),
        _option("odom_frame", str, "The frame that stands still; empty if there is none."),
        _option("floor_z_m", float, "The floor's z in `base_frame`.", -10, 10),
        _option("camera_xyz_m", float, "The camera in `base_frame`; empty for TF.", -100, 100),
        _option("camera_rpy_deg", float, "Its roll, pitch (down) and yaw (left).", -360, 360),
        _option("ignore_polygons", str, "The robot's body: each 'x,y x,y x,y', from 0 to 1."),
        _option("max_range_m", float, "The reach of free space and obstacles.", 1, 30),
        _option("resolution_m", float, "The costmap's cell.", 0.02, 0.5),
        _option("obstacle_classes", str, "Labels whose boxes are obstacles; empty for all."),
        _option("min_height_m", float, "Depth lower than this is floor.", 0.01, 2),
        _option("max_height_m", float, "The robot's height: nothing above it counts.", 0.1, 20),
        _option("memory_m", float, "Unseen marks go after this much driving; 0 for off.", 0, 100),
        _option("mover_classes", str, "Labels that move; empty for vehicles and animals."),
        _option("keep_movers_s", float, "Unseen people and movers go after this.", 0, 600),
        _option("footprint", str, "The robot's outline, as in Nav2: '[[x, y], ...]'."),
        _option("robot_radius_m", float, "The robot's radius, if it has no `footprint`.", 0.01, 10),
        _option("people_classes", str, "The labels that slow the robot."),
        _option("people_near_m", float, "The limit is lowest within this range.", 0, 50),
        _option("people_far_m", float, "There is no limit beyond this range.", 0.1, 50),
        _option("people_min_percent", float, "The lowest limit. Nav2 reads 0 as none.", 1, 100),
        _option("people_hold_s", float, "How long a limit outlasts its person.", 0, 60),
        _option("people_recover_s", float, "From the lowest limit back to none.", 0.1, 600),
        _option("people_stale_s", float, "With no result for this long, go slowest.", 0.05, 10),
    ]
)
