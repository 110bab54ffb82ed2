"""Two pipelines on the same frames, and the verdict."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from amr_trt.frames.errors import UserError
from amr_trt.frames.frame import Frame
from amr_trt.optimize.compare.detections import Seen, difference
from amr_trt.optimize.compare.layers import Side, compare_layers
from amr_trt.optimize.sampling import spread
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.progress import Progress, silent
from amr_trt.replay.store import describe
from amr_trt.sources.files import Unreadable
from amr_trt.sources.recording import Recording

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    max_frames: int = 100
    layer_frames: int = 4
    min_agreement: float = 90.0


def compare(
    reference: PipelineConfig,
    candidate: PipelineConfig,
    data: Recording,
    settings: Settings,
    progress: Progress = silent,
) -> dict[str, Any]:
    count, score = data.count, candidate.models[0].score
    total = count and min(count, settings.max_frames)
    sides: list[Side] = []
    outcomes = []
    about: dict[str, dict[str, Any]] = {}
    for name, asked in (("reference", reference), ("model", candidate)):
        # The very engine that was asked for, even one that its own check would replace.
        config = replace(asked, models=(replace(asked.models[0], checked=False),))
        lenient = replace(config, models=(replace(config.models[0], score=score / 2),))
        with SerialPipeline(lenient) as pipeline:
            pipeline.model.require_boxes()
            about[name] = describe(pipeline)
            about[name]["settings"]["score"] = score
            if sides:
                _check_different(about, sides[0][1].graph_sha256 == pipeline.model.graph_sha256)
            frames = _frames(data, settings.max_frames, warn=not sides)
            results = progress(pipeline.process(frames), total, f"Running the {name}")
            outcomes.append([Seen.of(result) for result in results])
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
    picked = set(spread(0, data.count or limit, limit))
    for number, item in enumerate(islice(data, max(picked) + 1)):
        if isinstance(item, Unreadable):
            if warn:
                log.warning("Dropped %s: %s", item.source, item.reason)
        elif number in picked:
            # In a bag, neither the topic nor the stamp need tell frames apart.
            yield replace(item, source=f"{item.source} #{number}") if data.topic else item
