"""The memory and the launches of `sweep.cu`."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.image import Bytes
from amr_trt.core.kernels import Download, KernelJob, KernelSource, Launch, Upload
from amr_trt.scene import marks
from amr_trt.scene.depth_kernels import views_of
from amr_trt.scene.marks import MARK, MOST_MARKS
from amr_trt.scene.sweeps import beams, filter, ground
from amr_trt.scene.sweeps.beams import ANSWER, ASKED
from amr_trt.scene.sweeps.filter import FilterSetup, Standpoint, SweepFindings, knot_scale
from amr_trt.sensors.lidar.messages import MOST_POINTS, POINT
from amr_trt.sensors.lidar.sweeps import TIME, PointSweep

_LEAST_POINTS = 2**12
_MOST_ASKED = 2 * MOST_MARKS  # The cameras' and the lidars'.
_PATCHES = ground.STEPS * ground.SECTORS
_OF_LIDAR = "nearest_m", "farthest_m", "voxel_m"
_OF_FIELD = "offsets", "sizes", "kinds", "big_endian"
_OF_SCENE = "floor_z_m", "max_height_m", "max_range_m"


def _struct(*members: tuple[str, int, str]) -> np.dtype[Any]:
    """From each type, its length or 0, and the names that have it."""
    fields = [
        (name, kind, (length,) * bool(length))
        for kind, length, names in members
        for name in names.split()
    ]
    return np.dtype(fields, align=True)


_STRUCTS = {
    "Mark": MARK,
    "Asked": ASKED,
    "Answer": ANSWER,
    "Given": _struct(
        *(("f8", 0, "resolution_m"), ("f8", 9, "pose"), ("f8", 2, "clock")),
        ("f4", 0, " ".join([*_OF_LIDAR, *_OF_SCENE, "least_height_m", "body_per_m"])),
        *(("f4", 12, "mount"), ("f4", 12 * filter.KNOTS, "motion"), ("f4", 3, "origin_m")),
        ("f4", ground.STEPS, "ranges_m allowances_m"),
        ("i4", 0, "count columns row_step point_step deskews cell_places asked"),
        ("i4", 4, "offsets sizes kinds big_endian"),
        ("?", filter.BODY_SIDE**2, "body"),
    ),
    "Grids": _struct(
        *(("i4", 2, "counts"), ("i4", beams.BEARINGS * beams.ELEVATIONS, "beams")),
        *(
            ("i4", MOST_POINTS // 32 + 1, "elected before"),
            ("i4", MOST_POINTS // 1024 + 1, "groups"),
        ),
        ("i4", beams.BEARINGS, "used"),
        ("i4", _PATCHES, "lowest upright witnessed"),
        ("f4", _PATCHES, "onward_m onward_way_m behind_m ground_m"),
    ),
    "Spot": _struct(("f4", 0, "x y z height_m"), ("i4", 0, "patch voxel")),
    "Voxel": _struct(("u8", 0, "key"), ("i4", 0, "first")),
    "Cell": _struct(("u8", 0, "key sum_x sum_y solid"), ("i4", 0, "points low high")),
    # The new marks follow it.
    "Exchange": _struct(
        ("u8", _MOST_ASKED * ASKED.itemsize // 8, "asked"),
        ("u8", _MOST_ASKED * ANSWER.itemsize // 8, "answers"),
    ),
}
SWEEP_SOURCE = KernelSource.of(
    Path(__file__).with_name("sweep.cu"),
    {
        **{n: getattr(marks, n) for n in ("NOBODY", "HALF", "BITS")},
        **{n: getattr(filter, n) for n in ("KNOTS", "BODY_SIDE", "VOXEL_BITS")},
        **{n: getattr(ground, n) for n in ("SECTORS", "STEPS", "WITNESS_STEPS", "BEHIND_STEPS")},
        **{n: getattr(beams, n) for n in ("BEARINGS", "ELEVATIONS", "NO_BEAM", "LEFT_BEAMS")},
    },
    {
        "FARTHEST_M": filter.FARTHEST_M,
        "TALL_M": marks.TALL_M,
        **{n: getattr(ground, n) for n in ("STEPS_PER_ROOT_M", "STEEPEST", "GENTLE", "UNEVEN_M")},
        **{n: getattr(ground, n) for n in ("UPRIGHT_M", "OVERHEAD_M", "TREND_M")},
        **{n: getattr(beams, n) for n in ("SLICE_M", "GRAZE_M", "BEYOND_M", "BEYOND", "LEFT_M")},
    },
    _STRUCTS,
)


class SweepKernels:
    """`filter_sweep` on the GPU. Only a larger cloud than any before costs new memory."""

    def __init__(self, job: KernelJob, setup: FilterSetup) -> None:
        self._job, scene = job, setup.scene
        self._most_cells = int(2 * scene.max_range_m / scene.resolution_m + 3) ** 2
        self._fixed = [job.scratch(_STRUCTS[name].itemsize) for name in ("Given", "Grids")]
        self._given_host = job.mapped(_STRUCTS["Given"].itemsize)[0]
        self._given, self._counts = views_of(self._given_host, _STRUCTS["Given"]), job.mapped(8)[0]
        self._give(
            **{name: getattr(setup.lidar, name) for name in _OF_LIDAR},
            **{name: getattr(scene, name) for name in (*_OF_SCENE, "resolution_m")},
            body=setup.body,
            body_per_m=filter.BODY_SIDE / 2 / setup.body_reach_m,
            ranges_m=ground.RANGES_M,
            allowances_m=ground.ALLOWANCES_M,
        )
        self._capacity = 0
        self._bytes: Bytes = np.zeros(0, np.uint8)
        self._make_room(_LEAST_POINTS, 16 * _LEAST_POINTS)  # The kernels are compiled now.

    def filter(self, sweep: PointSweep, at: Standpoint, asked: NDArray[Any]) -> SweepFindings:
        """The answers last until the next sweep."""
        count, size = len(sweep), sweep.data.size
        if count > self._capacity or size > self._bytes.size:
            self._make_room(count, size)
        self._bytes[:size] = sweep.data
        self._asked[: asked.nbytes] = asked.view(np.uint8)
        for number, name in enumerate((*POINT, TIME)):
            if name in sweep.fields:
                offset, dtype = sweep.fields[name]
                values = offset, dtype.itemsize, ord(dtype.kind), dtype.str[0] == ">"
                for key, value in zip(_OF_FIELD, values, strict=True):
                    self._given[key][number] = value
        self._give(
            **{name: getattr(sweep, name) for name in ("columns", "row_step", "point_step")},
            **{name: getattr(at, name) for name in ("mount", "origin_m", "least_height_m")},
            count=count,
            asked=len(asked),
            deskews=at.motion is not None,
            cell_places=0 if at.pose is None else 2 * min(count, self._most_cells),
        )
        if at.motion is not None:
            self._give(motion=at.motion, clock=knot_scale(at.timing))
        if at.pose is not None:
            self._give(pose=at.pose)
        self._job.run()
        rows, cells = self._counts.view(np.int32).tolist()
        new = self._marks[:cells]
        return SweepFindings(
            self._rows[:rows].copy(), new.take(new["cell"].argsort()), self._answers[: len(asked)]
        )

    def _give(self, **values: Any) -> None:
        for name, value in values.items():
            self._given[name][:] = value.ravel() if isinstance(value, np.ndarray) else value

    def _make_room(self, count: int, size: int) -> None:
        """With some to spare. The old memory stays, as freeing it would stall the GPU."""
        job, exchange = self._job, _STRUCTS["Exchange"]
        if size > self._bytes.size:
            self._bytes = job.mapped(size + size // 4)[0]
            self._bytes_address = job.scratch(self._bytes.size)
        if count > self._capacity:
            self._capacity = count = 1 << (count - 1).bit_length()
            cells = min(count, self._most_cells)
            lengths = {"Spot": count, "Voxel": 2 * count, "Cell": 2 * cells}
            rows, rows_address = job.mapped(16 * count)
            host, address = job.mapped(exchange.itemsize + cells * MARK.itemsize)
            self._addresses = [job.scratch(n * _STRUCTS[k].itemsize) for k, n in lengths.items()]
            self._addresses += rows_address, address
            self._rows = rows.view(np.float32).reshape(-1, 4)
            self._asked, answers, new = np.split(
                host, [_MOST_ASKED * ASKED.itemsize, exchange.itemsize]
            )
            self._answers, self._marks = answers.view(ANSWER), new.view(MARK)
        (given, grids), points = self._fixed, self._capacity
        threads = {
            **dict.fromkeys(("reset", "locate", "find_faces"), points),
            **{"find_witnesses": _PATCHES, "follow": ground.SECTORS},
            **{"classify": points, "elect": points, "number": points // 32 + 1, "finish": points},
            "answer": _MOST_ASKED,
        }
        arguments = given, grids, self._bytes_address, *self._addresses
        uploads = Upload(self._given_host, given), Upload(self._bytes, self._bytes_address)
        launches = (Launch(SWEEP_SOURCE, name, n, arguments) for name, n in threads.items())
        job.load([*uploads, *launches, Download(self._counts, grids)])
