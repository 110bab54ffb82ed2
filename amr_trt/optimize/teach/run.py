"""From a site's examples to a manifest, with figures from pictures that a head did not fit."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from amr_trt.backends.cpu.backend import open_session
from amr_trt.core.errors import UserError
from amr_trt.core.image import Bytes, Image
from amr_trt.core.progress import Progress, silent
from amr_trt.core.sensor import CameraConfig
from amr_trt.model.checkpoint import Array
from amr_trt.model.family import FLOOR_FAMILY
from amr_trt.model.fetch import fetch
from amr_trt.model.floor import head_matrix, patches_graph
from amr_trt.model.graph import input_of, output_shapes
from amr_trt.model.load import locate
from amr_trt.model.manifest import VERSION, Manifest, is_manifest, read_manifest
from amr_trt.optimize.sampling import spread
from amr_trt.optimize.teach.examples import FLOOR, OTHER, FloorExample, TeachSettings, read_examples
from amr_trt.optimize.teach.head import EncodedPicture, blank_head, figures, fit_head
from amr_trt.sensors.camera.input import PictureInput

MANIFEST, SHEET = "model.yaml", "held_out.jpg"
LEAST = {"iou": 0.6, "precision": 0.85}  # Held out. The nodes refuse a head under either.

_MOST_FOLDS, _MOST_PICTURES = 5, 600
_LEAST_SHARE = 0.01  # Of the pixels, for floor and for all else.
_TILE, _TILES = (320, 240), 8


@dataclass(frozen=True)
class Taught:
    accuracy: dict[str, Any]
    files: dict[str, bytes]


class PatchReader:
    """The model without its head."""

    def __init__(self, name: str) -> None:
        path = locate(name)
        manifest = read_manifest(path) if is_manifest(path) else None
        if not manifest or manifest.family != FLOOR_FAMILY or not manifest.input_size:
            raise UserError(f"{name} has no head to teach. Leave `--model` out, for indoor-floor.")
        if manifest.preprocess.resize != "stretch":
            raise UserError(f"{path}: a head is taught with `preprocess.resize: stretch`. Set it.")
        graph = patches_graph(fetch(manifest), *manifest.input_size[::-1])
        self.manifest = manifest
        self.head = head_matrix(manifest.floor_head, output_shapes(graph)["patches"][2])
        self._input = PictureInput(input_of(graph)[0], manifest.input_size, manifest.preprocess)
        self._session = open_session(name, graph.SerializeToString())

    def read(self, bgr: Bytes, labels: Bytes) -> EncodedPicture:
        image, tensor = Image.from_array(bgr), np.empty(self._input.shape, np.float32)
        self._input.fill(image, self._input.placement(image, CameraConfig()), tensor)
        features = self._session.run(None, {self._input.name: tensor})[0][0]
        resized = cv2.resize(labels, self._input.size, interpolation=cv2.INTER_NEAREST_EXACT)
        return EncodedPicture(features, np.asarray(resized, np.uint8))


@dataclass(frozen=True)
class _Lesson:
    """The close-up, from the picture's upper part, teaches that what fills the bottom of a view
    may be a wall or a load. Whole pictures nearly always have floor there."""

    group: int
    tile: Bytes
    whole: EncodedPicture
    close_up: EncodedPicture


def teach(sources: Sequence[Path], settings: TeachSettings, progress: Progress = silent) -> Taught:
    """Several sources are each held out in turn. One is cut into runs of neighbouring pictures."""
    if len({source.resolve() for source in sources}) < len(sources):
        raise UserError("A source is given twice, so it could not be held out. Give each once.")
    if len(sources) * settings.frames > _MOST_PICTURES:
        most = _MOST_PICTURES // len(sources)
        raise UserError(f"The limit is {_MOST_PICTURES} pictures in all. Set `--frames {most}`.")
    reader, lessons = PatchReader(settings.model), []
    random = np.random.default_rng(0)
    for number, source in enumerate(sources):
        examples = read_examples(source, settings, progress)
        if len(examples) == len(sources) == 1:
            raise UserError(f"{source} has one usable picture, so none can be held out. Give more.")
        for at, example in enumerate(progress(examples, len(examples), source.name)):
            group = number if len(sources) > 1 else at * _MOST_FOLDS // len(examples)
            lessons.append(_lesson(group, example, reader, random))
        _check_labels([each.whole for each in lessons[-len(examples) :]], reader.head, source)

    def fitted(without: int | None) -> Array:
        used = [p for each in lessons if each.group != without for p in (each.whole, each.close_up)]
        return fit_head(used, blank_head(reader.head) if settings.fresh else reader.head)

    groups = sorted({each.group for each in lessons})
    heads = {group: fitted(group) for group in progress(groups, len(groups), "holding out")}
    counts = np.array([each.whole.counts(heads[each.group]) for each in lessons])
    held_out = figures(counts.sum(0))
    accuracy: dict[str, Any] = {"pictures": len(lessons), "held_out": held_out}
    if not settings.fresh:
        accuracy["before"] = figures(np.sum([e.whole.counts(reader.head) for e in lessons], axis=0))
    accuracy["passed"] = all(held_out[name] >= least for name, least in LEAST.items())
    worst = np.argsort(-counts[:, 1], kind="stable")[: _TILES // 2].tolist()  # By false floor.
    shown = [lessons[at] for at in dict.fromkeys(worst + spread(0, len(lessons), _TILES // 2))]
    sheet = _sheet([_tinted(each, heads[each.group]) for each in shown])
    manifest = _manifest(reader.manifest, fitted(None), accuracy)
    return Taught(accuracy, {MANIFEST: manifest, SHEET: sheet})


def _lesson(
    group: int, example: FloorExample, reader: PatchReader, random: np.random.Generator
) -> _Lesson:
    height, width = (max(side // 3, 1) for side in example.labels.shape)
    top, left = random.integers(height), random.integers(2 * width)
    part = np.s_[top : top + height, left : left + width]
    close_up = reader.read(example.bgr[part].copy(), example.labels[part].copy())
    tile = np.asarray(cv2.resize(example.bgr, _TILE), np.uint8)
    return _Lesson(group, tile, reader.read(example.bgr, example.labels), close_up)


def _check_labels(pictures: Sequence[EncodedPicture], head: Array, source: Path) -> None:
    """Inverted masks would fit as well as right ones, and pass on held-out pictures too."""
    floor, other = (np.array([p.labels == label for p in pictures]) for label in (FLOOR, OTHER))
    fix = "In a mask, make the floor white and all else black."
    for name, flags in (("floor", floor), ("obstacle or wall", other)):
        if flags.mean() < _LEAST_SHARE:
            raise UserError(f"{source} shows hardly any {name}, and both are needed. {fix}")
    found = np.array([picture.floor(head) for picture in pictures])
    if found[other].mean() > 2 * found[floor].mean() + 0.1:
        raise UserError(f"{source} seems to mark all but the floor. {fix}")


def _tinted(lesson: _Lesson, head: Array) -> Bytes:
    """Floor that is found is green, false floor red, and floor that is missed blue."""
    found, labels = lesson.whole.floor(head), lesson.whole.labels
    colours = np.dstack(
        [~found & (labels == FLOOR), found & (labels != OTHER), found & (labels == OTHER)]
    )
    tint = cv2.resize(colours.astype(np.uint8) * 127, _TILE, interpolation=cv2.INTER_NEAREST)
    return np.where(tint.any(2, keepdims=True), lesson.tile // 2 + tint, lesson.tile)


def _sheet(tiles: list[Bytes]) -> bytes:
    tiles = tiles + [np.zeros_like(tiles[0])] * (len(tiles) % 2)
    rows = [np.hstack(tiles[: len(tiles) // 2]), np.hstack(tiles[len(tiles) // 2 :])]
    return bytes(cv2.imencode(".jpg", np.vstack(rows))[1].tobytes())


def _manifest(base: Manifest, head: Array, accuracy: dict[str, Any]) -> bytes:
    assert base.input_size
    local = (base.path.parent / base.source).absolute()
    values = {
        "version": VERSION,
        "source": base.source if "://" in base.source else str(local),
        "sha256": base.sha256,
        "family": base.family,
        "input_size": dict(zip(("width", "height"), base.input_size, strict=True)),
        "preprocess": asdict(base.preprocess),
        "accuracy": accuracy,
        "floor_head": [round(number, 4) for number in head.ravel().tolist()],
    }
    text = yaml.safe_dump(values, sort_keys=False, default_flow_style=None, width=92)
    return f"# Written by `amr-trt teach-floor`.\n{text}".encode()
