"""A pose as the nodes' parameters, as a URDF joint, and as the floor's grid over a picture."""

from collections.abc import Iterator
from contextlib import contextmanager
from xml.etree import ElementTree

import cv2
import numpy as np
import yaml
from numpy.typing import NDArray

from amr_trt.core.drawing import Caption
from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes, Image
from amr_trt.core.results import Result
from amr_trt.model.load import DEFAULT_MODEL
from amr_trt.optimize.calibrate.estimate import UNITS, angles_of, matrix_of
from amr_trt.optimize.calibrate.evidence import Joint, PoseEvidence
from amr_trt.optimize.calibrate.run import FoundPose, PoseValue
from amr_trt.optimize.calibrate.settings import CalibrationSettings
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.pipeline import why_no_people
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.lens import Lens
from amr_trt.scene.mounted_camera import upright_deg
from amr_trt.scene.records import Floats
from amr_trt.scene.transforms import moved
from amr_trt.tasks.boxes.masking import PeopleSearch, PeopleTrail

FILES = PARAMETERS, JOINT, GRID = "camera.yaml", "camera_joint.urdf", "grid.jpg"
_CELL_M, _REACH_M = 0.5, 6.0
_LINE, _AXIS, _HORIZON, _INK = (80, 255, 80), (60, 60, 255), (255, 200, 60), (255, 255, 255)


def files_of(
    found: FoundPose,
    evidence: PoseEvidence,
    settings: CalibrationSettings,
    detector: SerialPipeline | None = None,
) -> dict[str, bytes]:
    if (pose := found.pose) is None:
        return {}
    mount = matrix_of(pose / UNITS)
    remarks = ["From `amr-trt calibrate`.", *map(_remark, found.values)]
    picture, lens_mount = evidence.picture, mount @ evidence.offset
    picture = _masked(picture, lens_mount, detector) if detector else picture
    grid = draw_grid(picture, evidence.lens, lens_mount, settings.scene.floor_z_m)
    return {
        PARAMETERS: _parameters(pose, remarks, settings).encode(),
        JOINT: _urdf(mount, remarks, evidence.joint).encode(),
        GRID: cv2.imencode(".jpg", grid, [cv2.IMWRITE_JPEG_QUALITY, 90])[1].tobytes(),
    }


@contextmanager
def people_detector(settings: CalibrationSettings) -> Iterator[SerialPipeline | None]:
    """With `mask_people`. It runs on the CPU, as one picture is not worth an engine."""
    if not settings.mask_people:
        yield None
        return
    config = PipelineConfig.stated({"model": settings.model or DEFAULT_MODEL, "backend": "cpu"})
    with SerialPipeline(config) as pipeline:
        search = PeopleSearch(settings.scene.people_classes)
        if why := why_no_people(search, [pipeline]):
            raise UserError(why)
        pipeline.find_people(search)
        yield pipeline


def _masked(picture: Bytes, mount: Floats, detector: SerialPipeline) -> Bytes:
    """A detector misses people who are not upright, so it is told how the camera is turned."""
    detector.scheduler.turn("", upright_deg(mount, 0))
    (outcome,), trail = detector.process([Frame(Image.from_array(picture))]), PeopleTrail()
    trail.add(0, outcome.people if isinstance(outcome, Result) else None)
    return trail.masked(0, picture)


def _remark(value: PoseValue) -> str:
    if value.measured is not None:
        return f"{value.name} is within {value.within:g} {value.unit}, by {value.source}."
    kept = {"TF": "It is kept from TF.", "given": "It is as given.", "": "0 stands in: check it."}
    return f"{value.name} was NOT observed. {kept[value.origin]}"


def _parameters(pose: list[float], remarks: list[str], settings: CalibrationSettings) -> str:
    keys: dict[str, object] = {"camera_xyz_m": pose[:3], "camera_rpy_deg": pose[3:]}
    for key in ("base_frame", "floor_z_m"):  # The pose means nothing without them.
        if (value := getattr(settings.scene, key)) != getattr(SceneConfig, key):
            keys[key] = value
    section = {"ros__parameters": {settings.camera: keys} if settings.camera else keys}
    text = yaml.safe_dump({"/**/postprocess": section}, sort_keys=False, default_flow_style=None)
    return "".join(f"# {remark}\n" for remark in remarks) + text


def _urdf(mount: Floats, remarks: list[str], joint: Joint) -> str:
    origin = joint.parent_from_base @ mount @ joint.optical_from_child
    xyz, rpy = (
        " ".join(f"{round(number, 5) + 0:.5f}" for number in numbers)
        for numbers in (origin[:3, 3], angles_of(origin[:3, :3]))
    )
    name = joint.child.removesuffix("_link") + "_joint"
    element = ElementTree.Element("joint", name=name, type="fixed")
    ElementTree.SubElement(element, "parent", link=joint.parent)
    ElementTree.SubElement(element, "child", link=joint.child)
    ElementTree.SubElement(element, "origin", xyz=xyz, rpy=rpy)
    ElementTree.indent(element)
    comment = "\n     ".join(remarks)
    return f"<!-- {comment} -->\n{ElementTree.tostring(element, encoding='unicode')}\n"


def draw_grid(picture: Bytes, lens: Lens, mount: Floats, floor_z_m: float) -> Bytes:
    """Lines on the floor, the base frame's axes in red, and the horizon in blue."""
    canvas, from_base, line = picture.copy(), np.linalg.inv(mount), max(lens.width // 640, 1)

    def pixels(x: Floats | float, y: Floats | float, z: float = floor_z_m) -> Floats:
        return lens.pixels(moved(from_base, np.stack(np.broadcast_arrays(x, y, z), -1)))

    def inside(points: Floats, margin: float = 0.0) -> NDArray[np.bool_]:
        shares: Floats = np.abs(points / (lens.width, lens.height) - 0.5).max(-1)
        return shares < 0.5 + margin

    def stroke(points: Floats, colour: tuple[int, int, int]) -> None:
        seen = inside(points, 0.5)
        pieces = np.stack([points[:-1], points[1:]], 1)[seen[:-1] & seen[1:]]
        fine = np.rint((pieces - 0.5) * 16).astype(np.int32)
        cv2.polylines(canvas, list(fine), False, colour, line, cv2.LINE_AA, shift=4)

    along = np.linspace(-_REACH_M, _REACH_M, 601)
    marks = np.arange(-_REACH_M, _REACH_M + _CELL_M / 2, _CELL_M)
    for mark in sorted(map(float, marks), key=abs, reverse=True):
        for points in (pixels(mark, along), pixels(along, mark)):
            stroke(points, _LINE if mark else _AXIS)
    around = np.linspace(0, 2 * np.pi, 721)
    stroke(pixels(1e4 * np.cos(around), 1e4 * np.sin(around), mount[2, 3]), _HORIZON)
    last: Floats = np.full(2, np.inf)
    for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1)):
        for metres in range(1, int(_REACH_M) + 1):
            place, caption = pixels(x * metres, y * metres), Caption(f"{metres} m", 2 * line)
            if inside(place) and np.linalg.norm(place - last) > caption.height + 5:
                left, bottom, last = int(place[0]) + 3, int(place[1]) - 3, place
                corner = left + caption.width, bottom - caption.height - 1
                cv2.rectangle(canvas, (left, bottom + 2), corner, (0, 0, 0), cv2.FILLED)
                caption.write(canvas, left, bottom, _INK)
    return canvas
