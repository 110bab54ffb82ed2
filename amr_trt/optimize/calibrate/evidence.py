"""What a bag shows of where its camera is: depth, tags, odometry, and what TF says so far."""

import logging
import math
import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np

from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes
from amr_trt.core.progress import Progress
from amr_trt.optimize.calibrate.corners import sharpened
from amr_trt.optimize.calibrate.estimate import wrapped
from amr_trt.optimize.calibrate.settings import CalibrationSettings
from amr_trt.replay.scene.feed import BagFeed
from amr_trt.replay.scene.topics import find_topics
from amr_trt.scene.alignment import AlignmentCheck
from amr_trt.scene.depth import Depth, metres
from amr_trt.scene.lens import Lens
from amr_trt.scene.perceiver import CameraSetup, Perceiver
from amr_trt.scene.records import Floats
from amr_trt.scene.scene import Scene
from amr_trt.scene.tags.config import FAMILIES
from amr_trt.scene.tags.detector import Tag, TagDetector
from amr_trt.scene.tags.pose import TagPose, place_tag
from amr_trt.scene.view import parse_polygons
from amr_trt.sensors.camera.checks import glance
from amr_trt.sources.files import Unreadable, is_bag
from amr_trt.sources.recording import BagRecording, open_recording

MOST_FRAMES = 200
_MOST_CLOUDS, _CLOUD_POINTS, _LEAST_POINTS = 12, 12_000, 200
_DEPTH_TOLERANCE_MS = 500.0  # The floor stays where it is, so depth need not be the image's own.
_SPEED_NS = 50 * 10**6  # Speeds are taken over this time, in which the picture barely changes.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TagView:
    tag: Tag
    size_m: float
    pose: TagPose


@dataclass(frozen=True)
class Glimpse:
    """One frame. `odometry` is the robot's x, y and yaw, and `speeds` is how fast they change."""

    tags: list[TagView]
    odometry: Floats | None
    speeds: Floats


@dataclass(frozen=True)
class Joint:
    """The one that holds the camera. The matrices are TF's, on either side of it."""

    parent: str
    child: str
    parent_from_base: Floats
    optical_from_child: Floats


@dataclass
class PoseEvidence:
    """`mount` is TF's pose of the image's frame. `offset` is the lens's in that, as in stereo.

    `no_depth`, `no_tags` and `no_odometry` say why, where there is none.
    """

    lens: Lens
    picture: Bytes
    frame_id: str
    mount: Floats | None
    offset: Floats
    joint: Joint
    clouds: list[Floats] = field(default_factory=list)
    glimpses: list[Glimpse] = field(default_factory=list)
    no_depth: str = ""
    no_tags: str = ""
    no_odometry: str = ""


def read_evidence(path: Path, settings: CalibrationSettings, progress: Progress) -> PoseEvidence:
    recording, count = _open(path, settings)
    config = replace(settings.scene, depth=True, depth_tolerance_ms=_DEPTH_TOLERANCE_MS)
    topics = find_topics(
        recording,
        None if config.calibration else settings.camera_info_topic,
        settings.depth_topic if settings.depth else None,
    )
    if not (topics.camera_info or config.calibration):
        raise UserError(
            f"{recording.topic} comes with no CameraInfo, so nothing in it can be measured. "
            "Record `camera_info` too, or give `--calibration` a file."
        )
    if not (topics.depth or settings.tags.tags):
        raise UserError(
            f"{recording.topic} comes with no depth. Record depth that is aligned to it, or lay "
            "a tag on the floor, and give `--tags` and `--tag-size-m`."
        )
    perceiver = Perceiver({"": CameraSetup(config)}, float)
    feed, reader = BagFeed(recording, topics, perceiver), _FrameReader(perceiver, settings)
    for number, frame in enumerate(progress(feed, count, "")):
        if isinstance(frame, Unreadable):
            reader.faults["image"][f"On {frame.source}, {frame.reason}"] += 1
            continue
        lens = reader.add(frame)
        if lens and topics.depth and number * _MOST_CLOUDS >= len(reader.clouds) * count:
            perceiver.observe(*feed.later())
            reader.add_depth(frame, lens)
    if recording.cut_off:
        log.warning("%s Its readable frames are used.", recording.cut_off)
    for key, topic in (("image", topics.camera_info), ("depth", topics.depth)):
        if topic and (fault := feed.faults.get(topic.name)):
            reader.faults[key][fault] = count + 1  # It is the cause of the others.
    return reader.finish()


def _open(path: Path, settings: CalibrationSettings) -> tuple[BagRecording, int]:
    """A long bag is thinned. Gives about how many frames that leaves."""
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist. Give a bag, or use `--live`.")
    if not is_bag(path):
        raise UserError(f"{path} is no bag. Record the camera's topics, or use `--live`.")
    recording = open_recording(path, settings.topic, settings.start, settings.end or None)
    assert isinstance(recording, BagRecording)
    count = recording.count or sum(1 for _ in recording.messages())
    recording.stride = -(-count // (MOST_FRAMES if settings.tags.tags else 2 * _MOST_CLOUDS)) or 1
    return recording, -(-count // recording.stride)


class _FrameReader:
    """`faults` counts why frames gave no image, depth or odometry."""

    def __init__(self, perceiver: Perceiver, settings: CalibrationSettings) -> None:
        self._scene, self._tags = perceiver.scene(""), settings.tags
        self._detector = TagDetector(settings.tags.tags) if settings.tags.tags else None
        self._polygons = parse_polygons(settings.scene.ignore_polygons)
        self._shown: tuple[int, PoseEvidence] | None = None
        self._glimpses: list[Glimpse] = []
        self._unsized: set[int] = set()
        self._last_depth: Depth | None = None
        self._alignment = AlignmentCheck()
        self.clouds: list[Floats] = []
        self.faults: dict[str, Counter[str]] = {k: Counter() for k in ("image", "depth", "odom")}

    def add(self, frame: Frame) -> Lens | None:
        camera = self._scene.camera
        camera.follow(frame)
        try:
            lens, offset, picture = camera.lens(frame), camera.offset(frame), frame.payload.to_bgr()
        except FrameError as error:
            self.faults["image"][str(error)] += 1
            return None
        if self._shown and not _same(lens, self._shown[1].lens):
            raise UserError(
                "The camera's size or calibration changes during the recording. Choose a part "
                "with `--start` and `--end`."
            )
        tags = self._find_tags(picture, lens)
        if self._detector:
            self._glimpses.append(Glimpse(tags, *self._odometry(frame)))
        mount = None
        with suppress(FrameError):
            mount = camera.mount(frame) @ np.linalg.inv(offset)
        worth = len(tags) + 1000 * (mount is not None)
        if not self._shown or worth >= self._shown[0]:  # The first frames are often dark.
            name, joint = frame.frame_id.lstrip("/"), _joint(self._scene, frame)
            self._shown = worth, PoseEvidence(lens, picture, name, mount, offset, joint)
        return lens

    def add_depth(self, frame: Frame, lens: Lens) -> None:
        try:
            if (depth := self._scene.depth(frame)) is not self._last_depth:
                self._last_depth = depth
                self.clouds.append(self._cloud(depth, lens))
                if abs(depth.stamp_ns - frame.stamp_ns) < _SPEED_NS:
                    smooth = cv2.medianBlur(np.nan_to_num(metres(depth.values)), 5)  # No strays.
                    self._alignment.look(glance(frame.image).grid, Depth(smooth, 0), step_s=1.0)
        except FrameError as error:
            self.faults["depth"][str(error)] += 1

    def finish(self) -> PoseEvidence:
        if not self._shown:
            raise UserError(f"No frame can be used. {self._cause('image')}")
        evidence = replace(self._shown[1], clouds=self.clouds, glimpses=self._glimpses)
        if self._alignment.problem:
            evidence.clouds, evidence.no_depth = [], self._alignment.problem.reason
        elif not self.clouds:
            evidence.no_depth = self._cause("depth")
        if not any(glimpse.odometry is not None for glimpse in self._glimpses):
            evidence.no_odometry = self._cause("odom")
        if self._detector and not any(glimpse.tags for glimpse in self._glimpses):
            evidence.no_tags = (
                f"Tag {min(self._unsized)} is seen, but has no size. Give `--tag-size-m`."
                if self._unsized
                else f"No tag of the family {self._tags.tags} is seen. Check `--tags`, and that "
                "the camera sees a whole tag with its white margin."
            )
        return evidence

    def _cause(self, key: str) -> str:
        causes = self.faults[key].most_common(1)
        cause = causes[0][0] if causes else ""
        for topic in ("camera_info", "depth"):  # The nodes' advice, as this command's.
            cause = cause.replace(f"Remap `{topic}`", f"Set `--{topic.replace('_', '-')}-topic`")
        return cause

    def _find_tags(self, picture: Bytes, lens: Lens) -> list[TagView]:
        found, grey = [], cv2.cvtColor(picture, cv2.COLOR_BGR2GRAY)
        for rough in self._detector.find(grey, lens) if self._detector else ():
            tag = sharpened(rough, grey, FAMILIES[self._tags.tags].cells, lens)
            if not (size_m := self._tags.size_m(tag.id)):
                self._unsized.add(tag.id)
            elif (pose := place_tag(tag, size_m, lens)) and pose.doubt != "misfit":
                found.append(TagView(tag, size_m, pose))
        return found

    def _odometry(self, frame: Frame) -> tuple[Floats | None, Floats]:
        def at(stamp_ns: int) -> Floats:
            pose = self._scene.camera.odometry(replace(frame, stamp_ns=stamp_ns))
            return np.array([*pose[:2, 3], math.atan2(pose[1, 0], pose[0, 0])])

        now: Floats | None = None
        step: Floats = np.zeros(3)
        try:
            now = at(frame.stamp_ns)
            step = now - at(frame.stamp_ns - _SPEED_NS)
        except FrameError as error:
            self.faults["odom"][str(error)] += 1
        return now, np.append(step[:2], wrapped(step[2:])) * 1e9 / _SPEED_NS

    def _cloud(self, depth: Depth, lens: Lens) -> Floats:
        height, width = depth.values.shape
        stride = max(round(math.sqrt(height * width / _CLOUD_POINTS)), 1)
        # Each frame samples other pixels, and so other noise.
        part = np.s_[len(self.clouds) % stride :: stride]
        shares = np.stack(
            np.meshgrid(*((np.arange(n)[part] + 0.5) / n for n in (width, height))), -1
        )
        rays = lens.depth_rays(shares * (lens.width, lens.height))
        points = rays * metres(depth.values[part, part])[..., None]
        body = np.zeros((height, width), np.uint8)
        for polygon in self._polygons:
            cv2.fillPoly(body, [np.rint(polygon * (width, height)).astype(np.int32)], (1,))
        cloud: Floats = points[np.isfinite(points).all(-1) & (body[part, part] == 0)].astype(float)
        if len(cloud) < _LEAST_POINTS:
            raise FrameError("Depth is nearly all holes. Check the camera, and its nearest range.")
        return cloud


def _same(lens: Lens, other: Lens) -> bool:
    """Some drivers refine their calibration as they run, by too little to matter here."""
    corner = np.array([[lens.width, lens.height]]) / 4
    alike = np.allclose(lens.rays(corner), other.rays(corner), atol=2e-3, equal_nan=True)
    return alike and (lens.width, lens.height) == (other.width, other.height)


def _joint(scene: Scene, frame: Frame) -> Joint:
    """A driver publishes the frames within its camera, up to one such as `camera_link`. A joint
    to any below that would give it two parents."""
    transforms, base = scene.transforms, scene.config.base_frame.lstrip("/")
    optical = frame.frame_id.lstrip("/") or "camera"
    chain, robot = transforms.ancestors(optical), {"base_link", *transforms.ancestors(base)}
    own = chain[: next((at for at, name in enumerate(chain) if at and name in robot), None)]
    links = (name for name in own if name.endswith("_link") and "optical" not in name)
    child = next(links, own[-1] if own == chain else optical)
    parent = [*chain, base][chain.index(child) + 1]
    if parent in transforms.ancestors(scene.config.odom_frame):  # It has odometry of its own.
        parent = base
    try:
        inside = transforms.lookup(optical, child, frame.stamp_ns)
    except FrameError:
        return Joint(base, optical, np.eye(4), np.eye(4))
    with suppress(FrameError):
        return Joint(parent, child, transforms.lookup(parent, base, frame.stamp_ns), inside)
    return Joint(base, child, np.eye(4), inside)
