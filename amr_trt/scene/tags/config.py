"""Which tags a camera looks for, how large they are, and where they are on the dock."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from amr_trt.core.errors import UserError, suggest
from amr_trt.core.frame import Frame
from amr_trt.core.options import options_of, setting
from amr_trt.scene.records import Floats


@dataclass(frozen=True)
class TagFamily:
    """`cells` lie along the side of the square whose corners are found, and whose size is given.

    `wrong_bits` may be corrected. A short code is allowed few, or clutter would pass for it.
    """

    ids: int
    cells: int
    wrong_bits: int = 0


# AprilTag's three largest families are left out, as each needs gigabytes for its table of codes.
FAMILIES = {
    "tag36h11": TagFamily(587, 8, 2),
    "tag25h9": TagFamily(35, 7, 1),
    "tag16h5": TagFamily(30, 6),
    "tagStandard41h12": TagFamily(2115, 5, 2),
    "tagCircle21h7": TagFamily(38, 5),
    **{
        f"aruco_{bits}x{bits}_{ids}": TagFamily(ids, bits + 2)
        for bits in (4, 5, 6, 7)
        for ids in (50, 100, 250, 1000)
    },
    "aruco_original": TagFamily(1024, 7),
}
_SIZES_M = (0.005, 10)
_ENTRY = re.compile(r"\s*([0-9]{1,6})(?:-([0-9]{1,6}))?\s*=(.*)", re.DOTALL)


@dataclass(frozen=True)
class TagConfig:
    tags: str = setting(
        "", "The family of tags to find, such as tag36h11. If empty, none are looked for."
    )
    tag_size_m: float = setting(
        0.0,
        "The side of a tag's black square, or 0 if that is not known.",
        between=(0, _SIZES_M[1]),
    )
    tag_sizes_m: tuple[str, ...] = setting(
        (), "The sizes of tags that differ, each as 'ID=size' or 'ID-ID=size'."
    )
    dock_tags: tuple[str, ...] = setting(
        (), "The dock's tags: each 'ID=x y z', then roll, pitch and yaw if it is turned."
    )
    tag_rate_hz: float = setting(
        10.0, "How often to look for tags, or 0 for every frame.", between=(0, 1000)
    )
    tags_at_start: bool = setting(True, "Look for tags before any service asks for it.")

    def __post_init__(self) -> None:
        if not self.tags:
            for key in ("tag_size_m", "tag_sizes_m", "dock_tags"):
                if getattr(self, key):
                    raise UserError(f"`{key}` is set without `tags`. Name the tags' family.")
        elif self.tags not in FAMILIES:
            raise UserError(
                f"`tags` is {self.tags[:40]!r}, which is unknown. {suggest(self.tags, FAMILIES)}"
            )
        for key, sizes in (
            ("tag_size_m", [self.tag_size_m or 1]),
            ("tag_sizes_m", self._sizes.values()),
        ):
            for size in sizes:
                if not _SIZES_M[0] <= size <= _SIZES_M[1]:
                    raise UserError(
                        f"`{key}` gives a size of {size:g}; expected {_SIZES_M[0]} to "
                        f"{_SIZES_M[1]} metres."
                    )
        for number, pose in self.dock.items():
            if not (size := self.size_m(number)):
                raise UserError(
                    f"`dock_tags` has tag {number}, whose size is unknown. Set `tag_size_m`."
                )
            for other, beside in self.dock.items():
                apart_m = math.dist(pose[:3, 3], beside[:3, 3])
                if other < number and apart_m < min(size, self.size_m(other)) / 2:
                    raise UserError(
                        f"`dock_tags` puts tags {other} and {number} in one place. Give each its "
                        f"own, as in '{number}=0.15 0 0'."
                    )

    def size_m(self, number: int) -> float:
        """0 where it is unknown."""
        return self._sizes.get(number, self.tag_size_m)

    @property
    def places_tags(self) -> bool:
        return bool(self.tag_size_m or self.tag_sizes_m)

    @cached_property
    def dock(self) -> dict[int, Floats]:
        """For each of the dock's tags, the matrix that takes its points to the dock's frame."""
        poses: dict[int, Floats] = {}
        for number, values in self._entries("dock_tags", (0, 3, 6), "3=0.15 0 0").items():
            x, y, z, *turn = values or (0, 0, 0)
            if max(abs(x), abs(y), abs(z)) > _SIZES_M[1] or len(poses) == 64:
                raise UserError(
                    f"`dock_tags` is over the limit of 64 tags, each within {_SIZES_M[1]} m of "
                    "the dock. Give places in metres."
                )
            from scipy.spatial.transform import Rotation  # Only here, as it is slow to load.

            pose = poses[number] = np.eye(4)
            pose[:3, :3] = Rotation.from_euler("xyz", turn or (0, 0, 0), degrees=True).as_matrix()
            pose[:3, 3] = x, y, z
        return poses

    @cached_property
    def _sizes(self) -> dict[int, float]:
        entries = self._entries("tag_sizes_m", (1,), "3=0.05")
        return {number: values[0] for number, values in entries.items()}

    def _entries(self, key: str, counts: tuple[int, ...], example: str) -> dict[int, list[float]]:
        found: dict[int, list[float]] = {}
        for entry in filter(None, getattr(self, key)):
            match = _ENTRY.fullmatch(entry if "=" in entry else entry + "=")
            try:
                values = (
                    [float(word) for word in match[3].replace(",", " ").split()] if match else []
                )
            except ValueError:
                match = None
            if not match or len(values) not in counts or not all(map(math.isfinite, values)):
                raise UserError(f"`{key}` has {entry[:60]!r}; expected one such as '{example}'.")
            first, last = int(match[1]), int(match[2] or match[1])
            if not first <= last < (ids := FAMILIES[self.tags].ids):
                raise UserError(
                    f"`{key}` has {entry[:60]!r}, but the IDs of {self.tags} run from 0 up to "
                    f"{ids - 1}. Correct the ID or the family."
                )
            for number in range(first, last + 1):
                if found.setdefault(number, values) is not values:
                    raise UserError(f"`{key}` has tag {number} twice. Keep one.")
        return found


TAG_OPTIONS = options_of(TagConfig)
FINDING_OPTIONS = options_of(TagConfig, "tags", "tag_size_m", "tag_sizes_m", "dock_tags")


class TagPace:
    """Chooses frames at a mean rate by their stamps, so that it holds in simulated time too."""

    def __init__(self, rate_hz: float) -> None:
        self._period_ns = 1e9 / rate_hz if rate_hz else 0.0
        self._due_ns, self._stamp_ns = -math.inf, 0

    def takes(self, frame: Frame) -> bool:
        stands_still, self._stamp_ns = frame.stamp_ns == self._stamp_ns, frame.stamp_ns
        at_ns, period_ns = frame.arrived_ns if stands_still else frame.stamp_ns, self._period_ns
        early_ns = self._due_ns - at_ns
        if period_ns / 4 < early_ns <= period_ns * 1.5:  # Any earlier, and the clock went back.
            return False
        self._due_ns = (self._due_ns if abs(early_ns) < period_ns else at_ns) + period_ns
        return True
