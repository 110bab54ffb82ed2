"""A replay's boxes as a COCO or YOLO data set, for people to correct and to train on."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import yaml

from amr_trt.core.errors import UserError, printable
from amr_trt.core.frame import Frame
from amr_trt.core.geometry import turned_boxes
from amr_trt.core.image import Bytes
from amr_trt.core.options import options_of, setting
from amr_trt.core.output import OutFolder, writing_to
from amr_trt.core.results import Named, Tensor
from amr_trt.replay.run import FrameRunner
from amr_trt.replay.store import Seen
from amr_trt.tasks.boxes.comparison import numbered, overlaps
from amr_trt.tasks.boxes.masking import GREY, NEIGHBOURS, PeopleTrail
from amr_trt.tasks.boxes.people import is_person

_NOTICE, _SEAL, _FLAG = "README.txt", "\n\nAs written: ", "--dataset"
_THUMBNAIL = 64, 48
_CHANGED = 0.3  # A thumbnail's pixel has changed by this many of the picture's deviations.
_OTHER_VIEW, _MOVED = 0.3, 0.35  # Shares of changed pixels: in the picture, and in one box.
_PAUSE_NS = 10**9  # Objects that move in the same view give one picture in this time.
_REMEMBERED = 2000
_VALIDATION = 5  # The last of this many equal parts.


@dataclass(frozen=True)
class DatasetSettings:
    dataset: str = setting("", "A new folder for the frames and their boxes, to train on.")
    dataset_format: str = setting("yolo", "The format of that data set.", ("yolo", "coco"))

    def check_apart(self, *results: Path | None) -> None:
        own = Path(self.dataset).resolve()
        if any(folder and folder.resolve().is_relative_to(own) for folder in results):
            raise UserError(f"{self.dataset} is to hold results. Give `{_FLAG}` its own folder.")


DATASET_OPTIONS = options_of(DatasetSettings)


class FrameNames:
    """What a data set calls one camera's frames, by which its labels find them again."""

    def __init__(self) -> None:
        self._last, self._repeats = "", 0

    def of(self, frame: Frame, is_still: bool) -> str:
        """For every frame in turn. The name has no suffix."""
        if is_still:
            name = printable(Path(frame.source).stem).lstrip(".")[-60:]
        else:
            name = re.sub(r"\W+", "_", frame.source, flags=re.A).strip("_")[-100:]
            name += f"_{frame.stamp_ns:019d}"
        self._last, self._repeats = name, (self._repeats + 1) * (name == self._last)
        return name + f"-{self._repeats}" * bool(self._repeats)


class _Distinct:
    """Tells a new picture from one that is nearly the same as any that it has let through."""

    def __init__(self) -> None:
        self._kept: Tensor = np.empty((0, *_THUMBNAIL[::-1]), np.float32)
        self._stamp_ns = 0

    def takes(self, bgr: Bytes, boxes: Tensor, stamp_ns: int) -> bool:
        small = cv2.resize(bgr, _THUMBNAIL, interpolation=cv2.INTER_AREA).mean(2, np.float32)
        small = (small - small.mean()) / max(small.std(), 8)  # A change of exposure is no news.
        changed = np.abs(self._kept - small) > _CHANGED
        alike = changed[changed.mean(axis=(1, 2)) < _OTHER_VIEW]
        if not 0 < stamp_ns - self._stamp_ns < _PAUSE_NS:
            cells = boxes * np.tile(np.divide(_THUMBNAIL, bgr.shape[1::-1]), 2)
            for x1, y1, x2, y2 in np.rint(cells).astype(int).tolist():
                inside = alike[:, y1:y2, x1:x2]
                alike = alike[inside.sum(axis=(1, 2)) <= _MOVED * (x2 - x1) * (y2 - y1)]
        if len(alike):
            return False
        self._kept = np.concatenate([self._kept[1 - _REMEMBERED :], small[None]])
        self._stamp_ns = stamp_ns
        return True


class _Shot(NamedTuple):
    name: str
    frame: Frame
    found: list[Named]
    turn_deg: int
    number: int  # In the trail of people.


class _Example(NamedTuple):
    file: str
    width: int
    height: int
    found: list[Named]


@dataclass
class _Reel:
    """One camera's frames. Each waits for those that follow, whose people its mask needs."""

    people: PeopleTrail | None
    names: FrameNames = field(default_factory=FrameNames)
    distinct: _Distinct = field(default_factory=_Distinct)
    waiting: deque[_Shot] = field(default_factory=deque)
    examples: list[_Example] = field(default_factory=list)


class DatasetWriter(ExitStack):
    """`overwrite` replaces only a set that is as it was written, since corrections take hours."""

    def __init__(self, settings: DatasetSettings, overwrite: bool) -> None:
        super().__init__()
        self.path, self._format = Path(settings.dataset), settings.dataset_format
        with ExitStack() as held:
            self._folder = held.enter_context(OutFolder(self.path, (), overwrite, _FLAG))
            self._check_replaceable(overwrite)
            self._staging = self._folder.staging()
            self.push(held.pop_all())
        self._reels: dict[FrameRunner, _Reel] = {}
        self._classes: list[str] = []
        self._makers: list[str] = []
        self._files: set[str] = set()
        self._people_names: tuple[str, ...] | None = None
        self.figures = {"frames": 0, "pictures": 0, "boxes": 0}

    def start(self, runners: Iterable[FrameRunner], people: tuple[str, ...] | None) -> None:
        """`people` is `people_classes` while they are masked: a grey patch is no person."""
        self._people_names = people
        for runner in (runner for runner in runners if runner.pipeline.model.task.has_boxes):
            model, chosen = runner.pipeline.model, runner.lane.selection.classes
            self._makers.append(f"{printable(model.name)} (sha256 {model.sha256[:12]})")
            self._classes += [
                label
                for number, label in enumerate(model.labels)
                if (chosen is None or number in chosen)
                and (people is None or not is_person(label, people))
            ]
        self._classes = [*dict.fromkeys(self._classes)]
        if not self._makers:
            raise UserError(f"`{_FLAG}` writes boxes, and this model gives none. Give a detector.")
        if not self._classes:
            raise UserError(
                "Only people are detected, and they are masked, so a data set would have no "
                "labels. Add other classes, or give `--no-mask-people`."
            )

    def add(self, runner: FrameRunner, seen: Sequence[Seen], is_still: bool) -> None:
        """A frame that all of a camera's models have answered. `runner` is the first of them."""
        reel = self._reels.setdefault(runner, _Reel(runner.people))
        frame, results = seen[0].result.frame, [each.result for each in seen]
        name = reel.names.of(frame, is_still)
        # Tracks only guess where the objects are.
        if any(each.line.get("age_ms") for each in seen):
            return
        if not any(result.detections.has_boxes for result in results):
            return
        self.figures["frames"] += 1
        found = _merged([result.detections.named(result.labels) for result in results])
        turn_deg, number = runner.pipeline.sensor.config.turn_deg, len(runner.people or ()) - 1
        reel.waiting.append(_Shot(name, frame.kept(), found, turn_deg, number))
        if reel.people is None or len(reel.waiting) > NEIGHBOURS:
            self._consider(reel, reel.waiting.popleft())

    def finish(self) -> None:
        for reel in self._reels.values():
            while reel.waiting:
                self._consider(reel, reel.waiting.popleft())
        reels = [reel.examples for reel in self._reels.values()]
        examples = [example for reel in reels for example in reel]
        self.figures |= {"pictures": len(examples), "boxes": sum(len(e.found) for e in examples)}
        makers = " and ".join(dict.fromkeys(self._makers))
        notice = f"Model-labelled by {makers}. No person has checked these labels."
        notice += " People are masked, and have no labels." * (self._people_names is not None)
        with writing_to(self.path, _FLAG):
            if self._format == "coco":
                self._write_coco(examples, notice)
            else:
                self._write_yolo(reels, notice)
            self._write(_NOTICE, _sealed(notice, self._staging))

    def commit(self) -> None:
        with writing_to(self.path, _FLAG):
            self._check_replaceable(True)  # A replay can take hours.
            self._folder.commit(_files(self.path))

    def _check_replaceable(self, overwrite: bool) -> None:
        with writing_to(self.path, _FLAG):
            if not _files(self.path):
                return
            untouched = is_uncorrected(self.path)
        if not untouched:
            raise UserError(
                f"{self.path} holds corrected labels or other files, which are never replaced. "
                f"Give `{_FLAG}` a new folder."
            )
        if not overwrite:
            raise UserError(f"{self.path} holds a data set. Choose another, or add `--overwrite`.")

    def _consider(self, reel: _Reel, shot: _Shot) -> None:
        bgr = shot.frame.payload.to_bgr()
        found = [one for one in shot.found if one.label in self._classes]
        if reel.people is not None:
            bgr = reel.people.masked(shot.number, bgr)
            grey = (bgr == GREY).all(axis=2)
            if grey.all():
                return
            found = [one for one in found if not _is_hidden(grey, one.box)]
        (detections,) = numbered(found)
        if not reel.distinct.takes(bgr, detections.boxes, shot.frame.stamp_ns):
            return
        # The robot turns its pictures upright, so that is how a new model must learn them.
        boxes = turned_boxes(detections.boxes, bgr.shape[1::-1], shot.turn_deg).tolist()
        found = [one._replace(box=box) for one, box in zip(found, boxes, strict=True)]
        bgr = np.ascontiguousarray(np.rot90(bgr, -shot.turn_deg // 90))
        file = shot.name + f"-{len(self._files)}" * (shot.name.lower() in self._files)
        self._files.add(file.lower())
        self._write(f"images/{file}.jpg", cv2.imencode(".jpg", bgr)[1].tobytes())
        found = [one for one in found if one.box[2] > one.box[0] and one.box[3] > one.box[1]]
        reel.examples.append(_Example(file, bgr.shape[1], bgr.shape[0], found))

    def _write(self, name: str, content: str | bytes) -> None:
        with writing_to(self.path, _FLAG):
            (self._staging / name).parent.mkdir(parents=True, exist_ok=True)
        self._folder.write(name, content.encode() if isinstance(content, str) else content)

    def _write_coco(self, examples: Sequence[_Example], notice: str) -> None:
        images, annotations = [], list[dict[str, Any]]()
        for number, (file, width, height, found) in enumerate(examples, 1):
            images.append(
                {"id": number, "file_name": f"{file}.jpg", "width": width, "height": height}
            )
            for label, score, (x1, y1, x2, y2) in found:
                box = [round(side, 2) for side in (x1, y1, x2 - x1, y2 - y1)]
                entry = {"id": len(annotations) + 1, "image_id": number, "iscrowd": 0}
                entry["category_id"] = self._classes.index(label) + 1
                figures = {"bbox": box, "area": round(box[2] * box[3], 2), "score": round(score, 3)}
                annotations.append({**entry, **figures, "segmentation": []})
        content = {
            "info": {"description": notice},
            "licenses": [],
            "images": images,
            "annotations": annotations,
            "categories": [{"id": n, "name": name} for n, name in enumerate(self._classes, 1)],
        }
        self._write("annotations/instances.json", json.dumps(content))

    def _write_yolo(self, reels: Sequence[Sequence[_Example]], notice: str) -> None:
        """Neighbours are alike, so a random split would validate on what was trained on."""
        val = "train"
        for examples in reels:
            for number, (file, width, height, found) in enumerate(examples):
                split = "train"
                if number >= max(len(examples) * (_VALIDATION - 1) // _VALIDATION, 1):
                    split = val = "val"
                (folder := self._staging / "images" / split).mkdir(exist_ok=True)
                (self._staging / f"images/{file}.jpg").rename(folder / f"{file}.jpg")
                lines = (
                    f"{self._classes.index(label)} {(x1 + x2) / 2 / width:.6f} "
                    f"{(y1 + y2) / 2 / height:.6f} {(x2 - x1) / width:.6f} "
                    f"{(y2 - y1) / height:.6f}\n"
                    for label, _, (x1, y1, x2, y2) in found
                )
                self._write(f"labels/{split}/{file}.txt", "".join(lines))
        keys = {"description": notice, "train": "images/train", "val": f"images/{val}"}
        names = {"names": dict(enumerate(self._classes))}
        self._write("data.yaml", yaml.safe_dump(keys | names, allow_unicode=True, sort_keys=False))


def is_uncorrected(folder: Path) -> bool:
    """Whether it holds a data set of ours, in which no file has come, gone or changed."""
    with suppress(OSError):
        text = (folder / _NOTICE).read_bytes().decode(errors="replace")
        return _SEAL in text and text == _sealed(text.partition(_SEAL)[0], folder)
    return False


def _files(folder: Path) -> list[str]:
    """Ultralytics leaves a cache by the labels that it reads."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".cache")
    names = (str(path.relative_to(folder)) for path in files)
    return sorted(name for name in names if not name.startswith(".accepted"))


def _sealed(notice: str, folder: Path) -> str:
    digest = hashlib.sha256(notice.encode())
    for name in (name for name in _files(folder) if name != _NOTICE):
        path = folder / name
        digest.update(ascii((name, path.stat().st_size)).encode())
        digest.update(b"" if path.suffix == ".jpg" else path.read_bytes())
    return f"{notice}{_SEAL}{digest.hexdigest()}\n"


def _merged(sides: Sequence[list[Named]]) -> list[Named]:
    """An object keeps one box: that of the first model, and of the name that fits it best."""
    found = [one for side in sides for one in side]
    (boxes,) = numbered(found)
    model = np.repeat(np.arange(len(sides)), [len(side) for side in sides])
    same = overlaps(boxes, boxes, by_class=False) > 0.95
    same |= (overlaps(boxes, boxes) >= 0.5) & (model[:, None] != model)
    return [one for row, one in enumerate(found) if not same[row, :row].any()]


def _is_hidden(grey: Any, box: Sequence[float]) -> bool:
    x1, y1, x2, y2 = (round(side) for side in box)
    return bool(2 * grey[y1:y2, x1:x2].sum() > (x2 - x1) * (y2 - y1))
