"""The memory and the launches of `depth.cu`."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.kernels import Download, KernelJob, KernelSource, Launch, Upload
from amr_trt.scene import depth_samples, ground, marks
from amr_trt.scene.depth import unit_of
from amr_trt.scene.depth_samples import DepthSamples, Rays
from amr_trt.scene.ground import Ground
from amr_trt.scene.marks import MARK, MarkKind
from amr_trt.scene.records import Floats

_USUAL_SAMPLES = 2**15  # A lens of 80° has two thirds of that, with the default settings.
_MOST_ROWS, _MOST_COLUMNS = 1024, 2304  # More than all round, at a view's finest step.
_EACH_SAMPLE = ("smooth", "trust"), ("classify", "gather", "finish", "reach")

Fields = dict[str, NDArray[Any]]


class DepthKernels:
    """`sample_depth` on the GPU. A new view costs an upload, and only a larger one new memory."""

    def __init__(self, job: KernelJob) -> None:
        self._job = job
        self._rays: Rays | None = None
        self._make_room(_USUAL_SAMPLES)

    def sample(self, rays: Rays, values: NDArray[Any], pose: Floats) -> DepthSamples:
        if rays is not self._rays:
            self._describe(rays)
        given, grids = self._given, self._grids
        given["values"][: values.size] = values.ravel()
        given["unit"][:], given["pose"][:] = unit_of(values), pose.ravel()
        self._job.run()
        shown, near, count = self._found["counts"].tolist()
        things = self._marks[:count]
        things = things.take(things["cell"].argsort())
        things["cell"] //= marks.BANDS
        return DepthSamples(
            grids["ranges_m"],
            grids["z_m"],
            Ground(grids["ground_m"], grids["floor"], grids["below"]),
            grids["raised"],
            grids["too_near"],
            grids["seen"],
            self._found["seen_m"][: values.shape[1]],
            grids["passed_m"],
            marks.attach(things),
            shown,
            near,
        )

    def _make_room(self, capacity: int) -> None:
        """The old memory stays, as freeing it would stall the GPU."""
        job, structs = self._job, _structs(capacity)
        self._capacity, self._tables_type = capacity, structs["Tables"]
        self._tables, given, _, found = addresses = [
            job.scratch(structs[name].itemsize) for name in ("Tables", "Given", "Scratch", "Found")
        ]
        given_host, found_host = (job.mapped(structs[n].itemsize)[0] for n in ("Given", "Found"))
        self._given = views_of(given_host, structs["Given"])
        self._found = views_of(found_host, structs["Found"])
        host, spans = job.mapped(capacity // marks.MIN_POINTS * MARK.itemsize)
        self._marks = host.view(MARK)
        source, arguments = depth_source(capacity), (*addresses, spans)
        before, after = ([Launch(source, k, capacity, arguments) for k in n] for n in _EACH_SAMPLE)
        follow = Launch(source, "follow", _MOST_COLUMNS, arguments)
        job.load([Upload(given_host, given), *before, follow, *after, Download(found_host, found)])

    def _describe(self, rays: Rays) -> None:
        (rows, columns), size = rays.inside.shape, rays.inside.size
        if size > self._capacity:
            self._make_room(1 << (size - 1).bit_length())
        view, config = rays.view, rays.view.config
        content = np.zeros(self._tables_type.itemsize, np.uint8)
        values = {
            **{name: getattr(rays, name) for name in (*_RAYS, *_RAY_FLAGS, *_RAY_NUMBERS)},
            **{name: getattr(config, name) for name in (*_LIMITS, "resolution_m", "obstacles")},
            "camera_m": view.height_m,
            "rows": rows,
            "columns": columns,
            "first_rows": rays.first_rows,
            "per_m": 1 / np.minimum(rays.slopes, -1e-3),
            "stretches": len(rays.stretches),
            "stretch_ends": [stretch.stop for stretch in rays.stretches],
            "widest_border": np.ceil(depth_samples.BORDER_SHARE * rows) - 1,
        }
        for name, field in views_of(content, self._tables_type).items():
            field[: np.size(values[name])] = np.ravel(values[name])
        self._job.write(self._tables, content)
        self._grids = {name: self._found[name][:size].reshape(rows, columns) for name in _GRIDS}
        self._rays = rays


_RAYS, _RAY_FLAGS = ("x", "y", "up", "across"), ("inside", "around", "distinct")
_RAY_NUMBERS = ("horizon", "hole_rows")
_LIMITS = ("min_height_m", "max_height_m", "max_range_m")
_GRIDS = {
    **dict.fromkeys(("ranges_m", "z_m", "ground_m", "passed_m"), "f4"),
    **dict.fromkeys(("floor", "below", "raised", "too_near", "seen"), "?"),
}


def _structs(capacity: int) -> dict[str, np.dtype[Any]]:
    def each(kind: str, count: int, *names: str) -> list[tuple[Any, ...]]:
        return [(name, kind, (count,)) if count else (name, kind) for name in names]

    places = 2 * capacity  # In the hash table of cells and heights, which is thus half empty.
    fields = {
        "Tables": [
            ("resolution_m", "f8"),
            *each("f4", 0, "camera_m", *_LIMITS),
            *each("i4", 0, "rows", "columns", "stretches", "widest_border", *_RAY_NUMBERS),
            ("obstacles", "i4"),
            *each("f4", capacity, *_RAYS),
            *each("f4", _MOST_ROWS, "per_m"),
            *each("i4", _MOST_ROWS, "stretch_ends"),
            *each("i4", _MOST_COLUMNS, "first_rows"),
            *each("?", capacity, *_RAY_FLAGS),
        ],
        "Given": [("pose", "f8", (9,)), ("unit", "f4", (2,)), ("values", "f4", (capacity,))],
        "Scratch": [
            *each("u8", places, "keys", "sums_x", "sums_y"),
            *each("i4", places, "points", "lows", "highs", "tops"),
            *each("f4", capacity, "depth_m", "smooth_m", "heights_m", "passed_m"),
            *each("f4", _MOST_COLUMNS, "nearest_m", "farthest_m"),
            *each("i4", _MOST_COLUMNS, "first_known", "first_hole"),
            *each("i4", 2 * _MOST_ROWS, "borders"),
            *each("?", capacity, "agrees", "dense", "solid", "unknown", "passable"),
        ],
        "Found": [
            ("counts", "i4", (3,)),
            ("seen_m", "f4", (_MOST_COLUMNS,)),
            *((name, kind, (capacity,)) for name, kind in _GRIDS.items()),
        ],
    }
    return {"Mark": MARK} | {name: np.dtype(own, align=True) for name, own in fields.items()}


def depth_source(capacity: int = _USUAL_SAMPLES) -> KernelSource:
    columns, rows = depth_samples.DENSITY_BOX
    whole = {
        "CAPACITY": capacity,
        "MOST_ROWS": _MOST_ROWS,
        "BOX_COLUMNS": columns,
        "BOX_ROWS": rows,
        "THING": MarkKind.THING,
        **{n: getattr(marks, n) for n in ("NOBODY", "MIN_POINTS", "BANDS", "HALF", "BITS")},
    }
    real = {
        "BAND_M": marks.BAND_M,
        "CLIMB": 2.5 / ground.SLOPE,
        **{n: getattr(depth_samples, n) for n in ("WALL_M", "AGREE", "MIN_DENSITY", "WALL_NOISE")},
        **{n: getattr(ground, n) for n in ("SLOPE", "PIT_M", "ROUGH_M", "NOISE")},
        **{n: getattr(ground, n) for n in ("MOST_RISE_M", "FIRST_RISE_M")},
    }
    return KernelSource.of(Path(__file__).with_name("depth.cu"), whole, real, _structs(capacity))


def views_of(memory: NDArray[np.uint8], struct: np.dtype[Any]) -> Fields:
    """Each as a flat view."""
    return {name: memory.view(struct)[name].reshape(-1) for name in struct.names or ()}
