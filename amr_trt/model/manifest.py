"""The YAML file that says where a model comes from and how to feed it.

A user names one, or it lies beside a bare model, which without it could be read wrongly.
"""

import hashlib
import logging
import os
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from amr_trt.core.errors import UserError
from amr_trt.core.geometry import RESIZE_MODES
from amr_trt.core.options import Option, check_section, read_small, read_yaml
from amr_trt.core.sensor import Sensor
from amr_trt.model.families import FAMILIES, IMAGENET
from amr_trt.model.family import (
    FLOOR_FAMILY,
    OWLVIT,
    SEGMENTATION,
    Family,
    OwlVitFamily,
    SegmentationFamily,
    TaskFamily,
    import_family,
)
from amr_trt.model.labels import LABEL_SETS
from amr_trt.model.task_families import DEPTH, TASK_FAMILIES
from amr_trt.model.trust import ANYTHING, Trust
from amr_trt.sensors.camera.input import Preprocess
from amr_trt.sensors.camera.sensor import CameraSensor
from amr_trt.tasks.boxes.prompted import parse_prompts
from amr_trt.tasks.segmentation.heads import HeadLabels, checked_heads

VERSION = 1
MAX_INPUT_SIDE = 8192

_FAMILY_NAMES = (*FAMILIES, *TASK_FAMILIES, OWLVIT, SEGMENTATION, FLOOR_FAMILY)
_SIDE = Option(int, None, "in pixels.", between=(1, MAX_INPUT_SIDE))
_KEYS = {
    "version": Option(int, None, f"`version: {VERSION}`.", choices=(VERSION,)),
    "source": Option(str, None, "a file beside the manifest, or an hf:// or https:// address."),
    "sha256": Option(str, None, "what `sha256sum` prints for the source."),
    "family": Option(str, None, ", ".join(_FAMILY_NAMES) + ", or FILE.py:CLASS for your own."),
    "weights_sha256": Option(dict, {}),
    "input_size": Option(dict, {}),
    "preprocess": Option(dict, {}),
    "accuracy": Option(dict, {}),
    "heads": Option(dict, {}),
    "metric": Option(bool, False),
    "floor_head": Option(float, (), between=(-100, 100), many=True),
    "prompts": Option(str, (), many=True),
    "tokenizer_sha256": Option(dict, {}),
}
# Other programs list hashes in YAML too, but say nothing of how to read a model.
_OUR_KEYS = ("family", "labels", "heads", "preprocess", "input_size")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Manifest:
    """`family` is a name that any other manifest could use, and `reader` is that family itself.

    A shipped detector has no `reader` yet, as only its outputs tell which of two exports it is.
    """

    path: Path
    source: str
    sha256: str
    family: str
    input_size: tuple[int, int] | None
    preprocess: Preprocess
    labels: tuple[str, ...]
    accuracy: dict[str, Any]
    reader: Family | TaskFamily | None = field(compare=False)
    heads: HeadLabels
    own_sha256: str
    weights_sha256: dict[str, str]
    prompts: tuple[str, ...]
    tokenizer_sha256: dict[str, str]
    metric: bool
    floor_head: tuple[float, ...]

    @property
    def sensor(self) -> type[Sensor]:
        return self.reader.sensor if isinstance(self.reader, TaskFamily) else CameraSensor


def is_manifest(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_manifest(path: Path, trust: Trust = ANYTHING, named: bool = True) -> Manifest:
    """Only one that the user `named` may run code."""
    text = trust.read(path, "manifest", path)
    given, file = read_yaml(path, text), str(path)
    if type(given.get("version")) is int and given["version"] > VERSION:
        raise UserError(
            f"{file}: `version` is {given['version']}, and this release reads up to {VERSION}. "
            "Upgrade amr_trt."
        )
    named_set = isinstance(given.get("labels"), str)
    labels = Option(str, (), choices=tuple(LABEL_SETS) if named_set else (), many=not named_set)
    values = check_section(given, {**_KEYS, "labels": labels}, file)
    if not re.fullmatch("[0-9a-fA-F]{64}", values["sha256"]):
        raise UserError(f"{file}: `sha256` is not 64 hexadecimal digits. Run `sha256sum` for it.")
    if not named_set and not all(name.isprintable() and name for name in values["labels"]):
        raise UserError(f"{file}: `labels` has an empty or unprintable name. Name every class.")
    Option(bool, True).check(values["accuracy"].get("passed", True), f"{file}: `accuracy.passed`")
    for key in (key for key in ("source", "family") if "\0" in values[key]):
        raise UserError(f"{file}: `{key}` holds a NUL, which no name can. Correct it.")
    if trust.folder and "://" in values["source"]:
        raise UserError(
            f"{file}: `source` is an address, and an update downloads nothing. "
            "Put the file beside the manifest, and name that."
        )
    trust.confine(path.parent / values["source"], f"{file}: `source`")
    size = None
    if "input_size" in given:
        sides = {"width": _SIDE, "height": _SIDE}
        checked = check_section(values["input_size"], sides, file, "input_size.")
        size = (checked["width"], checked["height"])
    family = values["family"]
    reader: Family | TaskFamily | None = None
    if ":" in family and not named:
        raise UserError(
            f"{file}: `family` {family} is code, which runs only from a manifest that you name. "
            "If you trust it, give this manifest as the model."
        )
    if ":" in family:
        family, reader = import_family(family, path, trust)
    else:
        Option(str, None, choices=_FAMILY_NAMES).check(family, f"{file}: `family`")
    segments = family == SEGMENTATION
    read = {SEGMENTATION: "heads", OWLVIT: "prompts", DEPTH: "", FLOOR_FAMILY: ""}.get(
        family, "labels"
    )
    if values["metric"] and family != DEPTH:
        raise UserError(f"{file}: `metric` is only for `family: {DEPTH}`. Remove it.")
    for unread in (key for key in ("labels", "heads", "prompts") if key != read and values[key]):
        fix = f"Use `{read}`." if read else "Remove it."
        raise UserError(f"{file}: the {family} family has no `{unread}`. {fix}")
    heads = checked_heads(values["heads"], file) if segments else {}
    if segments:
        reader = SegmentationFamily(heads, path)
    floor = family == FLOOR_FAMILY
    if floor != bool(values["floor_head"]) or (
        floor and not values["source"].endswith(".safetensors")
    ):
        raise UserError(
            f"{file}: `family: floor`, `floor_head` and a safetensors `source` go together. "
            "`amr-trt teach-floor` writes them. For any other model, use `family: segmentation`."
        )
    if floor:
        reader = SegmentationFamily({"floor": ("other", "floor")}, path)
    if family in TASK_FAMILIES:
        reader = TASK_FAMILIES[family](path, values["metric"])
    if family == OWLVIT:
        reader = OwlVitFamily()
        try:
            parse_prompts(values["prompts"])
        except UserError as error:
            raise UserError(f"{file}: {error}") from None
    usual = IMAGENET if floor else (reader or FAMILIES[family]).preprocess
    return Manifest(
        path,
        values["source"],
        values["sha256"].lower(),
        family,
        size,
        _preprocess(values["preprocess"], usual, file),
        LABEL_SETS[values["labels"]] if named_set else values["labels"],
        dict(values["accuracy"]),
        reader,
        heads,
        hashlib.sha256(text).hexdigest(),
        {str(name): str(value).lower() for name, value in values["weights_sha256"].items()},
        values["prompts"],
        {str(name): str(value).lower() for name, value in values["tokenizer_sha256"].items()},
        values["metric"],
        values["floor_head"],
    )


def _preprocess(given: dict[str, Any], usual: Preprocess, file: str) -> Preprocess:
    options = {
        "resize": Option(str, usual.resize, choices=RESIZE_MODES),
        "channels": Option(str, usual.channels, choices=("rgb", "bgr")),
        "scale": Option(float, usual.scale, between=(1e-6, 1e3)),
        "mean": Option(float, usual.mean, between=(-1e6, 1e6), many=True),
        "std": Option(float, usual.std, between=(1e-6, 1e6), many=True),
        "pad": Option(int, usual.pad, between=(0, 255)),
    }
    # The family's values are checked too, since it may be a user's.
    merged = {**asdict(usual), **given}
    merged |= {key: [merged[key]] for key in ("mean", "std") if type(merged[key]) in (int, float)}
    values = check_section(merged, options, file, "preprocess.")
    for key in ("mean", "std"):
        if len(values[key]) == 1:
            values[key] *= 3
        if len(values[key]) != 3:
            raise UserError(
                f"{file}: `preprocess.{key}` has {len(values[key])} numbers. "
                "Give 3, one for each channel, or 1 for all."
            )
    return Preprocess(**values)


def manifest_beside(model: Path, sha256: str) -> Manifest | None:
    """Whichever has the model's hash. One that is faulty is an error, and is never passed over."""
    try:
        found = [read_manifest(path, named=False) for path in paths_beside(model, sha256)]
    except UserError as error:
        raise UserError(f"{model} is read through the manifest beside it. {error}") from None
    for other in found[1:]:
        if _reading(other) != _reading(found[0]):
            raise UserError(
                f"{found[0].path} and {other.path} both have the hash of {model}, and read it "
                "differently. Give the one that you mean as the model."
            )
    if found:
        log.info("Reading %s through its manifest, %s.", model.name, found[0].path.name)
    return found[0] if found else None


def paths_beside(model: Path, sha256: str) -> list[Path]:
    """Of the manifests that have its hash. A link has the neighbours of its target too."""
    folders = [model.parent, *([model.resolve().parent] if model.is_symlink() else [])]
    paths = (path for folder in folders for path in sorted(folder.glob("*")))
    files = (p for p in paths if is_manifest(p) and p.name[0] != "." and os.path.isfile(p))
    return [path for path in files if _describes(path, model, sha256)]


def _describes(path: Path, model: Path, sha256: str) -> bool:
    try:
        content = read_small(path)
    except UserError:
        return False
    text = content.replace(b"\0", b"").lower()  # UTF-16 too.
    has_hash = sha256.encode() in text
    if not has_hash and os.fsencode(model.name).lower() not in text:
        return False
    try:
        given = read_yaml(path, content)
    except UserError:
        if has_hash and any(key.encode() in text for key in _OUR_KEYS):
            raise
        return False
    if "sha256" not in given or not any(key in given for key in _OUR_KEYS):
        return False
    if str(given["sha256"]).lower() == sha256:
        return True
    if given.get("source") == model.name:
        log.warning("%s has another `sha256` than %s now has, so is not used.", path, model)
    return False


def _reading(manifest: Manifest) -> Manifest:
    """Without what has no bearing on the results."""
    verdict = {"passed": manifest.accuracy.get("passed") is not False}
    return replace(manifest, path=Path(), source="", own_sha256="", accuracy=verdict)
