"""A model's mAP on labelled pictures, by pycocotools."""

import contextlib
import io
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unicodedata import normalize

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.results import Result
from amr_trt.pipeline.serial import Failure
from amr_trt.replay.labels import read_labels
from amr_trt.replay.matches import Truth
from amr_trt.sources.files import read_image

log = logging.getLogger(__name__)


class Dataset:
    """A picture that is missing or bad is an error, since leaving it out would change the score."""

    def __init__(
        self, labels: Path, folder: Path | None, flag: str = "--images", exif: bool = True
    ) -> None:
        self._labels, self._exif = labels, exif
        self._content, self._folder = read_labels(labels, folder, flag, self._measure)
        self.images: list[dict[str, Any]] = self._content["images"]

    def _measure(self, file: Path) -> tuple[int, int]:
        image = read_image(file, self._exif)
        return image.width, image.height

    def categories(self, names: tuple[str, ...]) -> dict[str, int]:
        """Classes are matched by name, because models number them in several ways."""
        listed = {category["name"]: category["id"] for category in self._content["categories"]}
        alike = {_plain(name): name for name in names if name not in listed}
        ids = {n if n in names else alike.pop(_plain(n), n): id_ for n, id_ in listed.items()}
        used = {entry["category_id"] for entry in self._content["annotations"]}
        labelled = [name for name, id_ in ids.items() if id_ in used]
        if not ids.keys() & names:
            raise UserError(
                f"{self._labels} has labels such as {', '.join(labelled[:3])}, and none of the "
                f"model's, such as {', '.join(names[:3])}. Give `labels` in a manifest."
            )
        if unknown := sorted(set(labelled) - set(names)):
            log.warning(
                "The model has no label for these, so they score 0: %s.", ", ".join(unknown)
            )
        return ids

    def frames(self) -> Iterator[Frame]:
        boxes = defaultdict(list)
        for annotation in self._content["annotations"]:
            boxes[annotation["image_id"]].append(annotation["bbox"])
        for entry in self.images:
            image = read_image(self._folder / entry["file_name"], self._exif)
            self._check_size(entry, boxes[entry["id"]], image.width, image.height)
            yield Frame(image, source=entry["file_name"])

    def _check_size(
        self, entry: dict[str, Any], boxes: list[list[float]], width: int, height: int
    ) -> None:
        found = f"{entry['file_name']} is {width}x{height}"
        fix = "Use the pictures that were labelled."
        stated = entry.get("width", width), entry.get("height", height)
        if stated != (width, height):
            if stated == (height, width) and self._exif:
                fix = (
                    "If they were drawn without its EXIF tag, give `--rotation` 90 or 270, which "
                    "overrides the tag."
                )
            elif stated == (height, width):
                fix = "If they were drawn as its EXIF tag turns it, leave out `--rotation`."
            raise UserError(
                f"{found}, not the size that {self._labels} gives it: the labels are for "
                f"{stated[0]}x{stated[1]}. {fix}"
            )
        # One stray box is a slip of the hand, if the stated size vouches for the rest.
        outside = sum(x + w / 2 > width or y + h / 2 > height for x, y, w, h in boxes)
        if outside > (max(len(boxes) / 4, 1) if "width" in entry else 0):
            raise UserError(f"{found}, and {self._labels} has boxes outside that size. {fix}")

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
                    "category_id": ids[label],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "score": score,
                }
                for label, score, (x1, y1, x2, y2) in outcome.detections.named(outcome.labels)
                if label in ids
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


def _plain(name: str) -> str:
    return " ".join(normalize("NFKC", name).replace("_", " ").casefold().split())
