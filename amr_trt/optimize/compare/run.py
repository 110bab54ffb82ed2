"""Two pipelines on the same frames, and the verdict."""

import logging
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.options import setting
from amr_trt.core.progress import Progress, silent
from amr_trt.core.results import Detections, Named, Result, Selection
from amr_trt.engines.recipe import BuildSettings
from amr_trt.model.description import chosen_score
from amr_trt.model.load import takes_prompts
from amr_trt.optimize.compare.layers import Side, compare_layers
from amr_trt.optimize.sampling import spread
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.serial import Failure, SerialPipeline
from amr_trt.replay.store import describe
from amr_trt.sources.files import Unreadable
from amr_trt.sources.recording import Recording
from amr_trt.tasks.boxes.comparison import left_over, numbered, overlaps, pair_up
from amr_trt.tasks.boxes.people import LostPeople

FORMAT_VERSION = 1
_MIN_IOU = 0.5
_MAX_SCORE_CHANGE = 0.15
_KINDS = ("same", "rescored", "missing", "extra")
_WORST_FRAMES = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompareSettings:
    max_frames: int = setting(100, "Spread over the data.", between=(1, 1e6))
    layer_frames: int = setting(4, "Frames to compare layers on; 0 for none.", between=(0, 100))
    min_agreement: float = setting(90.0, "The percent of detections to agree.", between=(0, 100))


def reference_for(
    candidate: PipelineConfig, name: str, precision: str, backend: str
) -> PipelineConfig:
    """With no `name`, it is the same model. It is built plainly, but needs its plugins to build."""
    (model,) = candidate.models
    plain = vars(BuildSettings(tuned=False, plugins=model.plugins))
    model = replace(model, model=name or model.model, precision=precision, **plain)
    return replace(candidate, models=(model,), backend=backend)


def compare(
    reference: PipelineConfig,
    candidate: PipelineConfig,
    data: Recording,
    settings: CompareSettings,
    progress: Progress = silent,
) -> dict[str, Any]:
    prompted = [takes_prompts(side.models[0].model) for side in (reference, candidate)]
    count, score = data.count, chosen_score(candidate.models[0].score, any(prompted))
    total = count and min(count, settings.max_frames)
    sides: list[Side] = []
    outcomes = []
    about: dict[str, dict[str, Any]] = {}
    for name, asked in (("reference", reference), ("model", candidate)):
        # The very engine that was asked for, even one that its own check would replace.
        own = replace(asked.models[0], checked=False)
        if any(prompted) and not prompted[len(sides)]:  # It may be trained on the other's boxes.
            own = replace(own, prompts=())
        config = replace(asked, models=(own,))
        lenient = replace(config, models=(replace(config.models[0], score=score / 2),))
        with SerialPipeline(lenient) as pipeline:
            pipeline.model.require_boxes()
            about[name] = describe(pipeline)
            about[name]["settings"]["score"] = score
            if sides:
                _check_different(about, sides[0][1].graph_sha256 == pipeline.model.graph_sha256)
            frames = _frames(data, settings.max_frames, warn=not sides)
            results = progress(pipeline.process(frames), total, f"Running the {name}")
            outcomes.append([ComparedFrame.of(result) for result in results])
            chosen_backend = about[name]["hardware"]["backend"]
            sides.append((replace(config, backend=chosen_backend), pipeline.model))
    if not outcomes[0]:
        raise UserError(f"{data.path} has no readable frame. Give other pictures.")
    found = difference(outcomes[0], outcomes[1], score, candidate.models[0].iou)
    layers: dict[str, Any] = {"skipped": "`--layer-frames` is 0."}
    if settings.layer_frames:
        # A fault may show in one frame only, so the layers are read where the runs differ most.
        telling = [(f["source"], f["stamp_ns"]) for f in found["failed_frames"]]
        telling += [(f["source"], f["stamp_ns"]) for f in found["worst_frames"]]
        telling += [(seen.source, seen.stamp_ns) for seen in outcomes[0]]
        wanted = list(dict.fromkeys(telling))[: settings.layer_frames]
        again = _frames(data, settings.max_frames, warn=False)
        chosen = [frame for frame in again if (frame.source, frame.stamp_ns) in wanted]
        layers = compare_layers(sides[0], sides[1], chosen, progress)
    reasons = _reasons(found, settings.min_agreement)
    verdict = {"format_version": FORMAT_VERSION, "passed": not reasons, "reasons": reasons}
    return {**verdict, **about, "detections": found, "layers": layers}


@dataclass(frozen=True)
class ComparedFrame:
    """One frame's outcome, without its pixels."""

    source: str
    stamp_ns: int
    labels: tuple[str, ...]
    found: Detections
    failure: str = ""

    @classmethod
    def of(cls, outcome: Result | Failure) -> "ComparedFrame":
        where = outcome.frame.source, outcome.frame.stamp_ns
        if isinstance(outcome, Failure):
            return cls(*where, (), Detections.without_boxes(), outcome.reason)
        return cls(*where, outcome.labels, deepcopy(outcome.detections))

    def named(self) -> list[Named]:
        return self.found.named(self.labels)


def difference(
    reference: Sequence[ComparedFrame],
    candidate: Sequence[ComparedFrame],
    score: float,
    iou: float = Selection.iou,
) -> dict[str, Any]:
    """Between two runs' detections.

    Both runs keep scores below `score` too, so that just crossing it is not a lost object.
    """
    totals, changes, ious = dict.fromkeys(_KINDS, 0), [], []
    failed, frames, people = [], [], LostPeople((score, score), iou)
    for before, after in zip(reference, candidate, strict=True):
        where = {"source": before.source, "stamp_ns": before.stamp_ns}
        if before.failure or after.failure:
            sides = {"reference": before, "model": after}.items()
            failed += [
                {**where, "side": side, "reason": seen.failure}
                for side, seen in sides
                if seen.failure
            ]
            continue
        people.add(before.named(), after.named())
        first, second = numbered(before.named(), after.named())
        pairs = pair_up(first, second, overlaps(first, second), _MIN_IOU, score)
        missing, extra = left_over(first, second, pairs, score)
        moved = [abs(float(first.scores[i] - second.scores[j])) for i, j, _ in pairs]
        rescored = sum(change > _MAX_SCORE_CHANGE for change in moved)
        counts = {
            "same": len(pairs) - rescored,
            "rescored": rescored,
            "missing": len(missing),
            "extra": len(extra),
        }
        totals = {kind: totals[kind] + counts[kind] for kind in _KINDS}
        changes += moved
        ious += [overlap for _, _, overlap in pairs]
        frames.append((sum(counts.values()) - counts["same"], {**where, **counts}))
    frames.sort(key=lambda frame: -frame[0])
    total = sum(totals.values())
    return {
        "frames": len(reference),
        "agreement": round(100 * totals["same"] / total, 2) if total else None,
        **totals,
        "mean_score_change": round(float(np.mean(changes)), 4) if changes else None,
        "mean_iou": round(float(np.mean(ious)), 4) if ious else None,
        "people_lost": people.fault() or None,
        "worst_frames": [frame for wrong, frame in frames[:_WORST_FRAMES] if wrong],
        "failed_frames": failed,
    }


def _reasons(found: dict[str, Any], min_agreement: float) -> list[str]:
    reasons = []
    if failed := found["failed_frames"]:
        reasons.append("The {side} gave no result for {source}: {reason}".format(**failed[0]))
    elif found["agreement"] is None:
        reasons.append("Neither side detects anything. Give other frames, or lower `--score`.")
    if found["agreement"] is not None and found["agreement"] < min_agreement:
        reasons.append(f"{found['agreement']}% of detections agree, under {min_agreement:g}%.")
    if found["people_lost"] and min_agreement:
        reasons.append(found["people_lost"])
    return reasons


def _check_different(about: dict[str, dict[str, Any]], same_graph: bool) -> None:
    first, second = about.values()
    if same_graph and first == second:
        raise UserError(
            f"Both sides are {first['model']['name']} in {first['settings']['precision']} on "
            f"{first['hardware']['backend']}, so nothing can differ. Give `--reference` another "
            "model, or use a GPU: the cpu back end has no FP16."
        )


def _frames(data: Recording, limit: int, warn: bool) -> Iterator[Frame]:
    """Spread evenly over the input, where its length is known."""
    for number, item in data.only(spread(0, data.count or limit, limit)):
        if isinstance(item, Unreadable):
            if warn:
                log.warning("Dropped %s: %s", item.source, item.reason)
        else:
            # In a bag, neither the topic nor the stamp need tell frames apart.
            yield replace(item, source=f"{item.source} #{number}") if data.topic else item
