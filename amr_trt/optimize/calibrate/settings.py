"""What `amr-trt calibrate` is told. Keys that the nodes or replay have mean the same here."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from amr_trt.core.errors import UserError
from amr_trt.core.options import options_of, setting
from amr_trt.replay.job import Job
from amr_trt.replay.scene.settings import ReplayedScene
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.tags.config import TagConfig


@dataclass(frozen=True)
class CalibrationSettings:
    scene: SceneConfig = field(default_factory=SceneConfig)
    tags: TagConfig = field(default_factory=TagConfig)
    topic: str = ""
    start: float = 0.0
    end: float = 0.0
    camera_info_topic: str = ""
    depth_topic: str = ""
    depth: bool = setting(True, "Use depth that is aligned to the image, if there is any.")
    camera_xyz_m: tuple[float, ...] = setting(
        (), "The position, for what is not observed; empty for TF's.", between=(-100, 100)
    )
    camera_rpy_deg: tuple[float, ...] = setting(
        (), "Rough roll, pitch (down) and yaw (left); empty for TF's.", between=(-360, 360)
    )
    camera: str = setting("", "Its name in the nodes' `cameras`, if they have several.")
    mask_people: bool = setting(False, "Paint over people in the picture of the grid.")
    model: str = setting("", "The detector that finds them; empty for the default model.")

    def __post_init__(self) -> None:
        # The nodes' own check of the two. Here either may be given without the other.
        SceneConfig(camera_xyz_m=self.camera_xyz_m or (0, 0, 0), camera_rpy_deg=self.camera_rpy_deg)
        if self.tags.tags and not self.tags.places_tags:
            raise UserError(
                "`--tags` is given without their size. Measure the side of a tag's black square, "
                "and give it as `--tag-size-m`."
            )
        if self.depth_topic and not self.depth:
            raise UserError("`--depth-topic` is given with `--no-depth`. Leave one out.")
        if not (self.depth or self.tags.tags):
            raise UserError("`--no-depth` leaves nothing to measure by. Give `--tags` too.")
        if self.model and not self.mask_people:
            raise UserError("`--model` only finds people for `--mask-people`. Give that too.")
        if not re.fullmatch(r"([A-Za-z]\w{0,63})?", self.camera, re.ASCII):
            raise UserError(
                f"`--camera` is {self.camera[:80]!r}. Give its name in the nodes' `cameras`, such "
                "as front. `--topic` chooses its images."
            )

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> "CalibrationSettings":
        scene, tags, own = (
            {key: value for key, value in given.items() if key in table}
            for table in (_SCENE, _TAGS, _OWN)
        )
        return cls(SceneConfig(**scene), TagConfig(**tags), **own)


_SCENE = options_of(
    SceneConfig,
    *("calibration", "rectified", "base_frame", "odom_frame", "floor_z_m", "ignore_polygons"),
    "people_classes",
)
_TAGS = options_of(TagConfig, "tags", "tag_size_m", "tag_sizes_m")
_OWN = options_of(Job, "topic", "start", "end")
_OWN |= options_of(ReplayedScene, "camera_info_topic", "depth_topic")
_OWN |= options_of(CalibrationSettings)
_OWN["topic"] = replace(_OWN["topic"], help="The image topic, if there are several.")
CALIBRATION_OPTIONS = _OWN | _TAGS | _SCENE
