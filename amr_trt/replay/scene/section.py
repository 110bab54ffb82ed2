"""What the report shows of a scene."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from amr_trt.replay.changes import Tolerances
from amr_trt.replay.reasons import counted, where
from amr_trt.replay.scene.check import Moment
from amr_trt.replay.scene.comparison import SceneComparison
from amr_trt.replay.scene.pictures import annotated, from_above, jpeg, scaled
from amr_trt.replay.scene.reasons import failed_checks
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.records import Ints

_PICTURE_SIDE, _PLAN_SIDE = 640, 420


def section(
    run: Mapping[str, Any], scene: SceneComparison, limits: Tolerances, starts: Ints
) -> dict[str, Any] | None:
    """`starts` are the first frames of the charts' bars. With no scene there is no section."""
    if not ("scene" in run or "masks" in run):
        return None
    failed = failed_checks(scene, limits)
    moments, captions = {}, defaultdict(list)
    for name in failed:
        check = scene.checks[name]
        assert check.worst
        moments[check.worst.number] = check.worst
        captions[check.worst.number].append(f"{name}: {check.detail}.")
    if scene.sample and not moments:
        moments[scene.sample.number] = scene.sample
    range_m = run.get("scene", {}).get("max_range_m", SceneConfig.max_range_m)
    return {
        "failed": bool(failed),
        "summary": summary(run),
        "checks": [(name, check, name in failed) for name, check in scene.checks.items()],
        "moments": [
            {**_shown(moment, scene, range_m), "captions": captions[number]}
            for number, moment in moments.items()
        ],
        "has_plans": any(moment.now.scene.spaces for moment in moments.values()),
        # A bar shows its frames' worst: the oldest inference, or else the least.
        "timeline": {
            unit: np.nan_to_num((np.fmax if "ms" in unit else np.fmin).reduceat(values, starts))
            for unit, values in scene.timeline.items()
        },
    }


def summary(run: Mapping[str, Any]) -> str:
    parts = [f"{counted(run['tracks'], 'track')}."] if "tracks" in run else []
    if reuse := run.get("reuse"):
        parts.append(
            f"{reuse['predicted']:,} of {counted(run['frames'], 'frame')} were predicted, from an "
            f"inference at most {reuse['oldest_ms']:g} ms old."
        )
    return " ".join(parts)


def _shown(moment: Moment, scene: SceneComparison, range_m: float) -> dict[str, Any]:
    bgr = moment.bgr
    scale = _PICTURE_SIDE / max(bgr.shape[:2])
    frames = moment.before, moment.now
    names = sorted({found[0] for frame in frames if frame for found in frame.found})
    sides = {}
    for side, frame, labels in zip(("Golden", "Now"), frames, scene.labels, strict=True):
        if frame:
            pictures = {"the frame": annotated(scaled(bgr, scale), frame, labels, names, scale)}
            if any(other and other.scene.spaces for other in frames):
                pictures["from above"] = from_above(frame.scene, _PLAN_SIDE, range_m)
            sides[side] = [
                (alt, round(100 * picture.shape[1] / picture.shape[0]), jpeg(picture))
                for alt, picture in pictures.items()
            ]
    return {"number": moment.number, "where": where(moment.now), "sides": sides}
