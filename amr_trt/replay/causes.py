"""What differs between two runs, and which of that is likely to have failed the new one."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from amr_trt.core.frame import Frame
from amr_trt.core.image import Image
from amr_trt.core.results import Result
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.comparison import Comparison
from amr_trt.replay.golden import StoredFrame
from amr_trt.replay.reasons import some
from amr_trt.replay.scene.settings import REPLAY_OPTIONS
from amr_trt.replay.store import line_of
from amr_trt.tasks.boxes.changes import changes_between, harm

Differences = dict[str, dict[str, Any]]

_SECTIONS = (
    *("amr_trt", "input", "selection", "model", "settings", "hardware"),
    *("exif_turned", "jpeg_decoder"),
)
_SCENE_SECTIONS = ("scene", "floor_model", "camera", "topics", "tags", "lidars")
_CURED = 0.25  # The share of the harm that may be left, for a trial to have found the cause.
_MEANINGS = {
    "selection.": "Other frames were chosen",
    "scene.infer_": "Temporal reuse changed",
    "scene.max_reuse_ms": "Temporal reuse changed",
    "model.preprocess.channels": "The order of the colour channels changed",
    "model.preprocess.": "The model's preprocessing changed",
    "model.input_size.": "The model's input size changed",
    "settings.classes": "Other classes are kept",
    "settings.prompts": "The prompts changed",
    "settings.class_scores": "A class's threshold changed",
    "settings.score": "The score threshold changed",
    "settings.iou": "NMS's limit changed",
    "settings.rotation": "The rotation changed",
    "exif_turned": "Only one run turned photographs by their EXIF tag (`--rotation` overrides it)",
    "settings.bit_depth": "The bit depth changed",
    "settings.covered_s": "A check on the picture changed",
    "settings.frozen_s": "A check on the picture changed",
    "settings.precision": "The precision changed",
    "settings.builder.": "A builder setting changed",
    "hardware.runtime": "The runtime changed",
    "hardware.device": "The device changed",
    "jpeg_decoder": "The decoder of JPEG changed (`--jpeg-decoder cpu` uses none on the GPU)",
}
_SCENE_MEANINGS = {
    "scene.": "A setting of the scene changed",
    "lidars": "Other lidars are read",
    "tags.": "A setting of the tags changed",
    "floor_model.preprocess.": "The floor model's preprocessing changed",
    "floor_model.": "The floor model changed",
    "camera.focal_px": "The calibration changed",
    "camera.": "The camera's pose changed",
    "topics.": "The bag's topic for this changed",
}


def facts(run: Mapping[str, Any]) -> dict[str, Any]:
    """What may decide a run's results, by dotted key."""

    def flat(key: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            for inner, item in value.items():
                yield from flat(f"{key}.{inner}", item)
        else:
            yield key, list(value) if isinstance(value, tuple) else value

    return dict(
        item for key in (*_SECTIONS, *_SCENE_SECTIONS) if key in run for item in flat(key, run[key])
    )


def differences(golden: Mapping[str, Any], run: Mapping[str, Any]) -> Differences:
    old, new = facts(golden), facts(run)
    if "selection" not in golden:  # It is from before there was a choice.
        old |= {"selection.topic": "", "selection.start": 0, "selection.end": 0}
        old |= {"selection.stride": 1}
    defaults = facts({"scene": {key: option.default for key, option in REPLAY_OPTIONS.items()}})
    old, new = defaults | old, defaults | new
    # What only one run measured says no more than the setting that turned it on.
    one_sided = tuple(f"{s}." for s in _SCENE_SECTIONS[1:] if (s in golden) != (s in run))
    return {
        key: {"golden": old.get(key), "now": new.get(key)}
        for key in {**facts(run), **old}
        if old.get(key) != new.get(key) and (not key.startswith(one_sided) or key.endswith(".name"))
    }


def shown(value: Any, key: str = "") -> str:
    if value is None or value == []:
        return "all" if key == "settings.classes" else "not set"
    if key.endswith("sha256"):
        return str(value)[:12]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def likely_causes(
    changed: Differences, swapped: bool = False, seen: Sequence[str] = ()
) -> list[str]:
    """Those that say most come first. `seen` is the classes that the golden run found."""
    left = dict(changed)
    causes = _changed_models(left)
    if swapped:
        causes.append(
            "Red and blue are swapped: with the colour channels exchanged, the worst frames match "
            "the golden run. Check the image's encoding, and the manifest's `preprocess.channels`."
        )
    if (kept := left.get("settings.classes")) and kept["now"]:
        cut = [name for name in seen if name not in kept["now"]]
        if cut:
            del left["settings.classes"]
            causes.append(f"`classes` no longer keeps {some(cut)}.")
    for prefix, meaning in (_MEANINGS | _SCENE_MEANINGS).items():
        for key in [key for key in left if key.startswith(prefix)]:
            old, new = (_brief(shown(value, key)) for value in left.pop(key).values())
            causes.append(f"{meaning}: `{key}` was {old}, and is {new}.")
    return causes or [
        "The model, the settings and the hardware are as in the golden run, so look at the "
        "recording, the labels, and any code of your own."
    ]


def _changed_models(left: Differences) -> list[str]:
    """It takes from `left` the differences that come with another model."""
    causes = []
    for key in ("model", "floor_model"):
        if not (hashes := left.pop(f"{key}.sha256", None)):
            continue
        names = left.pop(f"{key}.name", {})
        old, new = (
            f"{_brief(str(names.get(side, 'a file')))} with the hash {shown(value, 'sha256')}"
            for side, value in hashes.items()
        )
        causes.append(f"The {key.replace('_', ' ')} changed: it was {old}, and is {new}.")
        if f"{key}.family" in left:  # Each family has its own preprocessing.
            for own in [own for own in left if own.startswith(f"{key}.")]:
                del left[own]
    precision = left.get("settings.precision")
    if precision and "int8" in precision["now"] and "int8" not in str(precision["golden"]):
        del left["settings.precision"]
        quantized = (
            f"The model is now quantized to INT8 (precision {precision['golden']} before, "
            f"{precision['now']} now). `amr-trt quantize` keeps the layers that INT8 harms in "
            "FP16, and `amr-trt compare` names them."
        )
        causes[:1] = [" ".join([*causes[:1], quantized])]
    return causes


def scene_causes(changed: Differences) -> list[str]:
    """For a run whose boxes passed, where the detector is the last to suspect."""
    own = {k: v for k, v in changed.items() if k.startswith(tuple(_SCENE_MEANINGS))}
    return likely_causes(own or changed)


def colours_are_swapped(pipeline: SerialPipeline, comparison: Comparison) -> bool:
    """By trial, as no record shows a swap inside a driver or an export."""
    before = after = 0.0
    for exhibit in comparison.worst():
        if exhibit.frame.scene.age_ms:  # Any inference would cure a frame that was predicted.
            continue
        swapped = Frame(Image.from_array(np.ascontiguousarray(exhibit.bgr[..., ::-1])))
        (outcome,) = pipeline.process([swapped])
        if not isinstance(outcome, Result):
            return False
        old = [change.old for change in exhibit.changes if change.old]
        new = StoredFrame.of(line_of(outcome)).found
        before += exhibit.harm
        after += harm(changes_between(old, new, comparison.limits))
    return after < before * _CURED


def _brief(text: str) -> str:
    return text if len(text) <= 80 else text[:79] + "…"
