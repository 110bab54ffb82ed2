"""A model's mAP on pictures with COCO labels, by pycocotools."""

import contextlib
import io
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from amr_trt.frames.errors import UserError
from amr_trt.frames.frame import Frame
from amr_trt.frames.results import Result
from amr_trt.pipeline.serial import Failure
from amr_trt.replay.matches import Truth
from amr_trt.sources.files import read_image

MAX_LABELS_BYTES = 2**30
_NEEDS: dict[str, dict[str, tuple[type, ...]]] = {
    "images": {"id": (int, str), "file_name": (str,)},
    "categories": {"id": (int,), "name": (str,)},
    "annotations": {"image_id": (int, str), "category_id": (int,), "bbox": (list,)},
}

log = logging.getLogger(__name__)


class Dataset:
    """A picture that is missing or bad is an error, since leaving it out would change the score."""

    def __init__(self, labels: Path, folder: Path, flag: str = "--images") -> None:
        self._labels, self._folder = labels, folder
        self._content = _read(labels)
        self.images: list[dict[str, Any]] = self._content["images"]
        for image in self.images:
            if not (folder / image["file_name"]).is_file():
                raise UserError(
                    f"{labels} lists {image['file_name']}, which is not in {folder}. "
                    f"Point `{flag}` at its folder."
                )

    def categories(self, names: tuple[str, ...]) -> dict[str, int]:
        """Classes are matched by name, because models number them in several ways."""
        ids = {category["name"]: category["id"] for category in self._content["categories"]}
        if not ids.keys() & names:
            raise UserError(
                f"{self._labels} has labels such as {', '.join(list(ids)[:3])}, and none of the "
                f"model's, such as {', '.join(names[:3])}. Give `labels` in a manifest."
            )
        if unknown := sorted(ids.keys() - names):
            log.warning(
                "The model has no label for these, so they score 0: %s.", ", ".join(unknown)
            )
        return ids

    def frames(self) -> Iterator[Frame]:
        for entry in self.images:
            image = read_image(self._folder / entry["file_name"])
            size = image.width, image.height
            if size != (entry.get("width", size[0]), entry.get("height", size[1])):
                raise UserError(
                    f"{entry['file_name']} is {size[0]}x{size[1]}, not the size that "
                    f"{self._labels} gives it. Use the pictures that were labelled."
                )
            yield Frame(image, source=entry["file_name"])

    def truth(self, names: tuple[str, ...]) -> list[list[Truth]]:
        """Each picture's objects. Classes that `names` lacks are numbered after those it has."""
        listed = [category["id"] for category in self._content["categories"]]
        number = {id_: len(names) + i for i, id_ in enumerate(listed)}
        number |= {id_: names.index(n) for n, id_ in self.categories(names).items() if n in names}
        objects: dict[Any, list[Truth]] = {image["id"]: [] for image in self.images}
        for entry in self._content["annotations"]:
            x, y, width, height = entry["bbox"]
            box, label = (x, y, x + width, y + height), number[entry["category_id"]]
            objects[entry["image_id"]].append(Truth(box, label, bool(entry["iscrowd"])))
        return list(objects.values())

    def subset(self, indices: Iterable[int]) -> dict[str, Any]:
        """COCO's JSON for some of the pictures."""
        images = [self.images[index] for index in indices]
        ids = {image["id"] for image in images}
        annotations = [a for a in self._content["annotations"] if a["image_id"] in ids]
        return {**self._content, "images": images, "annotations": annotations}

    def score(self, outcomes: Iterable[Result | Failure], ids: dict[str, int]) -> dict[str, Any]:
        found = []
        for outcome, image in zip(outcomes, self.images, strict=True):
            if isinstance(outcome, Failure):
                raise UserError(f"{outcome.frame.source}: {outcome.reason}")
            found += [
                {
                    "image_id": image["id"],
                    "category_id": ids[outcome.labels[int(label)]],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "score": score,
                }
                for x1, y1, x2, y2, score, label in outcome.detections.rows.tolist()
                if outcome.labels[int(label)] in ids
            ]
        with contextlib.redirect_stdout(io.StringIO()):
            truth, detected = COCO(), COCO()
            truth.dataset = {"info": {}, **self._content}
            truth.createIndex()
            evaluation = COCOeval(truth, truth.loadRes(found) if found else detected, "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        names = ("mAP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")
        figures = {
            name: round(100 * float(value), 2) if value >= 0 else None
            for name, value in zip(names, evaluation.stats, strict=False)
        }
        return {**figures, "images": len(self.images), "detections": len(found)}


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_LABELS_BYTES:
            raise UserError(f"{path} is over the 1 GiB limit for labels. Use a part of the set.")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({error}). Give COCO's instances file.") from None
    for section, needs in _NEEDS.items():
        entries = content.get(section) if isinstance(content, dict) else None
        if not isinstance(entries, list) or not entries:
            raise UserError(f"{path} has no `{section}`. Give COCO's instances file.")
        for index, entry in enumerate(entries):
            for key, kinds in needs.items():
                if not isinstance(entry, dict) or type(entry.get(key)) not in kinds:
                    raise UserError(
                        f"{path}: `{section}[{index}].{key}` is missing or wrong. Fix it."
                    )
    ids = {key: {entry["id"] for entry in content[key]} for key in ("images", "categories")}
    if len(ids["images"]) < len(content["images"]) or len(set(map(type, ids["images"]))) > 1:
        raise UserError(
            f"{path}: `images` repeats an id, or mixes kinds. Give each its own number."
        )
    names = {entry["name"] for entry in content["categories"]}
    if not len(names) == len(ids["categories"]) == len(content["categories"]):
        raise UserError(f"{path}: `categories` repeats a name or an id. Give each its own.")
    for index, entry in enumerate(content["annotations"]):
        box, where = entry["bbox"], f"{path}: `annotations[{index}]`"
        if len(box) != 4 or not all(map(_is_number, box)) or min(box[2:]) < 0:
            raise UserError(f"{where} has a bad `bbox`. Give x, y, width and height.")
        if entry["image_id"] not in ids["images"] or entry["category_id"] not in ids["categories"]:
            raise UserError(f"{where} refers to an image or category that is not listed. Add it.")
        entry["id"] = index + 1  # pycocotools takes an id of 0 for "no match".
        if not _is_number(area := entry.setdefault("area", box[2] * box[3])) or area < 0:
            raise UserError(f"{where} has a bad `area`. Give it in square pixels, or remove it.")
        if entry.setdefault("iscrowd", 0) not in (0, 1):
            raise UserError(f"{where} has a bad `iscrowd`. Give 0 or 1.")
    return {section: content[section] for section in _NEEDS}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e10
