"""Labelled pictures as labelling tools export them, brought into one checked form: COCO's."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote

from amr_trt.core.errors import UserError
from amr_trt.core.options import read_yaml
from amr_trt.sources.stills import is_picture

MAX_LABELS_BYTES = 2**30
_NEEDS: dict[str, dict[str, tuple[type, ...]]] = {
    "images": {"id": (int, float, str), "file_name": (str,)},
    "categories": {"id": (int, float, str), "name": (str, int)},
    "annotations": {"image_id": (int, float, str), "category_id": (int, float, str)},
}
_YAML = (".yaml", ".yml")
_CLASS_LISTS = re.compile(r"(_?classes|labels)\.txt|.*\.(names|labels)")
_NOT_OBJECTS = re.compile(rf"{_CLASS_LISTS.pattern}|(train|val|valid|test|readme.*)\.txt", re.I)
_OVERHANG = 0.5  # Of the picture's side. Beyond it, a YOLO coordinate is no share of that side.

Coco = dict[str, Any]
Measure = Callable[[Path], tuple[int, int]]


def read_labels(path: Path, folder: Path | None, flag: str, measure: Measure) -> tuple[Coco, Path]:
    """Also the folder that each `file_name` is in. `measure` gives a picture's width and height."""
    try:
        path = Path(os.path.abspath(path))
        folder = folder and Path(os.path.abspath(folder))
        path.stat()
        if coco := _coco_file(path):
            beside = coco.parent.parent if coco.parent.name == "annotations" else coco.parent
            pictures = _Pictures(folder or beside, flag)
            return _read_coco(coco, pictures), pictures.folder
        pictures = _Pictures(folder or _root(path), flag)
        return _read_yolo(path, pictures, folder is None, measure), pictures.folder
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check the path."
        ) from None


def label_files(path: Path) -> list[Path]:
    """All that may hold the labels at that path."""
    is_coco = path.suffix.lower() not in (*_YAML, ".txt", ".names", ".data") and not path.is_dir()
    return [path] if is_coco else list(_files_under(_root(path)))


def read_mask_folder(path: Path, folder: Path | None, flag: str) -> dict[Path, Path]:
    """Each picture's mask, which is a PNG file of its name. Empty if these are other labels."""
    files = list(_files_under(path)) if path.is_dir() else []
    if any(f.suffix in (".json", ".txt") and not _NOT_OBJECTS.fullmatch(f.name) for f in files):
        return {}
    pairs, listed = {}, dict[Path, dict[str, Path]]()
    for mask in files:
        if mask.suffix.lower() != ".png" or "images" in mask.relative_to(path).parts:
            continue
        beside = Path(os.path.abspath(mask)).parent.with_name("images")
        if (place := folder or beside) not in listed:
            listed[place] = {file.stem: file for file in _files_under(place) if is_picture(file)}
        picture = listed[place].get(mask.stem)
        if picture is None or picture.samefile(mask) or picture in pairs:
            raise UserError(
                f"The mask {mask} has no picture of its own in {place}. Point `{flag}` at the "
                "pictures, and give each mask its picture's name."
            )
        pairs[picture] = mask
    return pairs


class _Pictures:
    """A tool lists a picture by the path that it had there, which may have been on Windows."""

    def __init__(self, folder: Path, flag: str) -> None:
        self.folder, self.flag = folder, flag

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for file in _files_under(self.folder):
            files[normalize("NFC", file.name)].append(file)  # macOS stores accents apart.
        return files

    def find(self, name: str, listing: Path) -> Path:
        if os.path.isfile(self.folder / name):
            return self.folder / name
        for spelling in (name, unquote(name)):
            parts = tuple(re.split(r"[\\/]+", spelling))
            found = self._by_name.get(normalize("NFC", parts[-1]), [])
            for length in range(2, len(parts) + 1):
                found = [f for f in found if f.parts[-length:] == parts[-length:]] or found
            if len(found) > 1:
                raise UserError(
                    f"{listing} lists {name}, which may be {found[0]} or {found[1]}. "
                    f"Point `{self.flag}` at its folder."
                )
            if found:
                return found[0]
        raise UserError(
            f"{listing} lists {name}, which is not in {self.folder}. "
            f"Point `{self.flag}` at its folder."
        )

    def name(self, file: Path) -> str:
        return os.path.relpath(file, self.folder)


def _files_under(folder: Path) -> Iterator[Path]:
    seen = set()
    for place, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(f for f in folders if f[0] != "." and f != "__MACOSX")
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        yield from (Path(place, name) for name in sorted(names) if name[0] != ".")


def _bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_LABELS_BYTES:
        raise UserError(f"{path} is over the 1 GiB limit for labels. Use a part of the set.")
    return path.read_bytes()


def _number(value: Any) -> float | None:
    """Some tools write numbers as text."""
    try:
        number = float(value)
    except (OverflowError, TypeError, ValueError):
        return None
    return number if abs(number) < 1e10 and type(value) is not bool else None


def _box_around(points: list[float]) -> list[float]:
    xs, ys = points[::2], points[1::2]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def _coco_file(path: Path) -> Path | None:
    """None for YOLO's labels."""
    if not path.is_dir():
        return None if path.suffix.lower() in (*_YAML, ".txt", ".names", ".data") else path
    if _class_files(path):  # Label Studio puts a notes.json beside them.
        return None
    found = sorted([*path.glob("[!.]*.json"), *path.glob("annotations/[!.]*.json")])
    if len(found) > 1:
        raise UserError(f"{path} holds {found[0].name} and {found[1].name}. Name one COCO file.")
    return found[0] if found else None


def _read_coco(path: Path, pictures: _Pictures) -> Coco:
    content = _sections(path)
    image_ids, category_ids = (_ids(path, content, key) for key in ("images", "categories"))
    for index, entry in enumerate(content["annotations"]):
        where = f"{path}: `annotations[{index}]`"
        entry["bbox"] = box = _coco_box(entry, where)
        entry["image_id"] = image_ids.get(_key(entry["image_id"]))
        entry["category_id"] = category_ids.get(_key(entry["category_id"]))
        if None in (entry["image_id"], entry["category_id"]):
            raise UserError(f"{where} refers to an image or category that is not listed. Add it.")
        entry["id"] = index + 1  # pycocotools takes an id of 0 for "no match".
        if (area := _number(entry.get("area") or box[2] * box[3])) is None or area < 0:
            raise UserError(f"{where} has a bad `area`. Give it in square pixels, or remove it.")
        if (crowd := entry.get("iscrowd") or 0) not in (0, 1):
            raise UserError(f"{where} has a bad `iscrowd`. Give 0 or 1.")
        entry["area"], entry["iscrowd"] = area, int(crowd)
    if all(max(entry["bbox"]) <= 1 for entry in content["annotations"]):
        raise UserError(f"{path} has every `bbox` from 0 to 1. COCO's boxes are in pixels.")
    # Roboflow adds an empty parent, which may have the name of a real class.
    used = {entry["category_id"] for entry in content["annotations"]}
    by_name: dict[str, dict[str, Any]] = {}
    for category in sorted(content["categories"], key=lambda entry: entry["id"] not in used):
        category["name"] = name = str(category["name"])
        if by_name.setdefault(name, category) is not category and category["id"] in used:
            raise UserError(f"{path}: `categories` repeats the name {name}. Give each its own.")
    content["categories"] = [c for c in content["categories"] if by_name[c["name"]] is c]
    _locate(path, content["images"], pictures)
    return content


def _locate(path: Path, images: list[dict[str, Any]], pictures: _Pictures) -> None:
    named: dict[Path, str] = {}
    for image in images:
        file = pictures.find(name := image["file_name"], path)
        if named.setdefault(file, name) != name:
            raise UserError(
                f"{path} lists {named[file]} and {name}, and there is only {file}. "
                f"Point `{pictures.flag}` at the folder that holds both."
            )
        image["file_name"] = pictures.name(file)
        for side in ("width", "height"):  # A tool that never opened the picture writes null or 0.
            if length := _number(image.pop(side, None)):
                image[side] = round(length)


def _sections(path: Path) -> Coco:
    fix = "Export the labels as COCO's instances file, or as YOLO text."
    try:
        content = json.loads(_bytes(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON ({error}). {fix}") from None
    for section, needs in _NEEDS.items():
        entries = content.get(section) if isinstance(content, dict) else None
        if not isinstance(entries, list) or not entries:
            raise UserError(f"{path} has no `{section}`. {fix}")
        for index, entry in enumerate(entries):
            for key, kinds in needs.items():
                if not isinstance(entry, dict) or type(entry.get(key)) not in kinds:
                    raise UserError(
                        f"{path}: `{section}[{index}].{key}` is missing or wrong. Fix it."
                    )
    return {section: content[section] for section in _NEEDS}


def _key(id_: object) -> str:
    """The same for 7, 7.0 and "7"."""
    return str(id_).removesuffix(".0")


def _ids(path: Path, content: Coco, section: str) -> dict[str, int]:
    """Numbers the entries, unless each has a whole number already."""
    entries, ids = content[section], {}
    numbered = all(type(entry["id"]) is int and abs(entry["id"]) < 2**63 for entry in entries)
    for number, entry in enumerate(entries, 1):
        if (key := _key(entry["id"])) in ids:
            raise UserError(f"{path}: `{section}` repeats the id {key}. Give each its own.")
        ids[key] = entry["id"] = entry["id"] if numbered else number
    return ids


def _coco_box(entry: dict[str, Any], where: str) -> list[float]:
    given, outlines = entry.get("bbox"), entry.get("segmentation")
    outlined = not given and isinstance(outlines, list) and all(type(o) is list for o in outlines)
    if outlined:
        given = [value for outline in entry["segmentation"] for value in outline]
    if isinstance(given, list):
        values = [number for number in map(_number, given) if number is not None]
        if len(values) == len(given) >= 4:
            box = _box_around(values) if outlined else values
            if len(box) == 4 and min(box[2:]) >= 0:
                return box
    raise UserError(f"{where} has a bad `bbox`. Give x, y, width and height.")


def _read_yolo(path: Path, pictures: _Pictures, choose: bool, measure: Measure) -> Coco:
    """With `choose`, the set's own files say which of its pictures to take."""
    class_file, names, settings = _classes(path)
    own = class_file.parent == _root(path)
    files, listed = _yolo_pictures(class_file, settings if choose and own else {}, pictures)
    texts = _texts(path, files, pictures)
    paired: dict[Path, Path] = {}
    for file, text in zip(files, texts, strict=True):
        if (other := paired.setdefault(text, file)) != file and text.is_file():
            raise UserError(f"{text} may label {other.name} or {file.name}. Rename one of them.")
    for place in sorted({text.parent for text in texts}) if not listed else ():
        for text in sorted(place.glob("[!.]*.txt")):
            if text not in paired and not _NOT_OBJECTS.fullmatch(text.name) and any(_lines(text)):
                raise UserError(
                    f"{text} labels a picture that is not in {pictures.folder}. "
                    f"Add the picture, remove the file, or point `{pictures.flag}` at its folder."
                )
    images, annotations = [], []
    for number, (file, text) in enumerate(zip(files, texts, strict=True), 1):
        images.append({"id": number, "file_name": pictures.name(file)})
        objects = list(_objects(text, names, "kpt_shape" in settings)) if text.is_file() else []
        size = measure(file) if objects else (0, 0)
        for label, shares, corners in objects:
            box = [share * side for share, side in zip(shares, size * 2, strict=True)]
            entry: Coco = {"image_id": number, "category_id": label, "bbox": box, "iscrowd": 0}
            if corners:
                entry["segmentation"] = [[share * size[n % 2] for n, share in enumerate(corners)]]
            annotations.append({**entry, "area": box[2] * box[3]})
    if not annotations:
        raise UserError(f"{path} labels no object in {pictures.folder}. Use a set that has some.")
    return {
        "images": images,
        "categories": [{"id": number, "name": name} for number, name in names.items()],
        "annotations": [{**entry, "id": number} for number, entry in enumerate(annotations, 1)],
    }


def _root(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in _bytes(path).decode("utf-8-sig").rstrip().splitlines()]
    except UnicodeError:
        raise UserError(f"{path} is not readable text. Save it as UTF-8.") from None


def _class_files(folder: Path) -> list[Path]:
    return [
        file
        for file in sorted(folder.glob("[!.]*"))
        if _CLASS_LISTS.fullmatch(file.name)
        or (file.suffix in _YAML and re.search(rb"""(?m)^\W*names["']? *:""", _bytes(file)))
    ]


def _classes(path: Path) -> tuple[Path, dict[int, str], dict[Any, Any]]:
    """The nearest file that names the classes, the names, and what else a data.yaml holds."""
    files = [path]
    if path.suffix.lower() not in _YAML and not _CLASS_LISTS.fullmatch(path.name):
        root = _root(path)
        places = root, root / "labels", *root.parents[:2]
        files = next(filter(None, map(_class_files, places)), [])
    if not files:
        raise UserError(
            f"Nothing in or above {path} names its classes, and a model may number them in another "
            "way. Add classes.txt, with a name on each line, or the set's data.yaml."
        )
    first, *others = map(_class_names, sorted(files, key=lambda file: file.suffix not in _YAML))
    for other in (other for other in others if other[1] != first[1]):
        raise UserError(f"{first[0]} and {other[0]} name different classes. Give the right one.")
    return first


def _class_names(file: Path) -> tuple[Path, dict[int, str], dict[Any, Any]]:
    settings = read_yaml(file) if file.suffix.lower() in _YAML else None
    names = _lines(file) if settings is None else settings.get("names")
    names = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(re.fullmatch(r"[0-9]{1,9}", str(n)) for n in names):
        raise UserError(f"{file} has no list of `names`. Give the set's data.yaml.")
    for number, name in names.items():
        if type(name) not in (str, int) or name == "":
            raise UserError(f"{file}: class {number} has no name, or one that needs quotes.")
    if len(set(map(str, names.values()))) < len(names):
        raise UserError(f"{file} repeats a name. Give each class its own.")
    return file, {int(number): str(name) for number, name in names.items()}, settings or {}


def _yolo_pictures(
    file: Path, settings: dict[Any, Any], pictures: _Pictures
) -> tuple[list[Path], bool]:
    """Those that a data.yaml gives for validation, or else all; and whether a list chose them."""
    entries = next(filter(None, map(settings.get, ("val", "valid", "test", "train"))), ".")
    bases = [file.parent / str(settings.get("path") or ""), file.parent]
    files, listed = [], False
    for entry in entries if isinstance(entries, list) else [entries]:
        # `path` is often another machine's, and Roboflow writes ../valid for ./valid.
        name = str(entry).replace("\\", "/")
        places = [file.parent / name.removeprefix("../"), *(base / name for base in bases)]
        place = next(filter(os.path.exists, places), None) if settings else pictures.folder
        if place is None:
            raise UserError(f"{file} names {entry}, which is not there. Add `{pictures.flag}`.")
        if place.suffix == ".txt":
            files += [pictures.find(line, place) for line in _lines(place) if line]
            listed = True
        else:
            files += filter(is_picture, _files_under(Path(os.path.abspath(place))))
    if not files:
        raise UserError(f"{pictures.folder} has no pictures. Point `{pictures.flag}` at them.")
    return list(dict.fromkeys(files)), listed


def _texts(path: Path, files: list[Path], pictures: _Pictures) -> list[Path]:
    """Where each picture's objects are, by the first layout that fits. No file means none."""
    root = _root(path)
    beside = [file.with_suffix(".txt") for file in files]
    names = [pictures.name(text) for text in beside]
    twins = [Path("/labels/".join(str(text).rsplit("/images/", 1))) for text in beside]

    def fits(texts: list[Path]) -> bool:
        inside = path.suffix.lower() in _YAML or texts[0].is_relative_to(root)
        return inside and any(t.is_file() and not _CLASS_LISTS.fullmatch(t.name) for t in texts)

    for texts in filter(fits, ([root / name for name in names], twins, beside)):
        return texts
    places = sorted({file.parent for file in _files_under(root) if file.suffix == ".txt"})
    found = [place for place in places if fits([place / name for name in names])]
    if len(found) > 1:
        raise UserError(f"Both {found[0]} and {found[1]} label these pictures. Name one of them.")
    if not found:
        raise UserError(
            f"{root} has no labels for the pictures in {pictures.folder}, such as {names[0]}. "
            f"Point `{pictures.flag}` at the pictures that were labelled."
        )
    return [found[0] / name for name in names]


def _objects(
    text: Path, names: dict[int, str], posed: bool
) -> Iterator[tuple[int, list[float], list[float]]]:
    """Each class, box and polygon, in shares of the picture. A box is left, top, width, height."""
    for number, line in enumerate(_lines(text), 1):
        if not (words := line.split()):
            continue
        where = f"{text}, line {number},"
        # Key points follow a box, and so does CVAT's track number.
        words = words[:5] if posed or (len(words) == 6 and words[5].isdigit()) else words
        values = [value for value in map(_number, words) if value is not None]
        if len(values) < max(len(words), 5) or len(values) % 2 == 0:
            raise UserError(
                f"{where} is `{line:.60}`. Expected a class number, then a box's centre, width and "
                "height or a polygon's corners, with a point for decimals."
            )
        label, *shares = values
        if label not in names:
            raise UserError(
                f"{where} has class {label:g}, which has no name. Classes count from 0."
            )
        x, y, width, height = shares[:4]
        box = _box_around(shares) if shares[4:] else [x - width / 2, y - height / 2, width, height]
        if min(box[2:]) < 0 or not all(-_OVERHANG <= share <= 1 + _OVERHANG for share in shares):
            raise UserError(f"{where} is `{line:.60}`. Give shares of the picture, from 0 to 1.")
        yield int(label), box, shares if shares[4:] else []
