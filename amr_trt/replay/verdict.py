"""What a replay comes to, as `verdict.json` stores it, and as JUnit XML for CI servers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any
from xml.etree import ElementTree

import numpy as np

from amr_trt.core.errors import one_line
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.causes import (
    Differences,
    colours_are_swapped,
    differences,
    likely_causes,
    scene_causes,
)
from amr_trt.replay.comparison import Comparison
from amr_trt.replay.labelled import about_accuracy
from amr_trt.replay.reasons import (
    LOST_PEOPLE,
    about_data,
    about_emptiness,
    about_frames,
    about_losses,
    about_objects,
    about_problems,
    about_the_run,
    about_the_scene,
    about_unchecked,
    counted,
    older_rules,
)
from amr_trt.tasks.boxes.changes import KINDS

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_TAGS = {"failed": "failure", "error": "error", "recorded": "skipped"}


@dataclass
class Verdict:
    """`status` is passed, failed, updated, recorded (nothing was compared) or error (no run)."""

    status: str
    reasons: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    frames_compared: int = 0
    objects: dict[str, Any] = field(default_factory=dict)
    classes: dict[str, dict[str, Any]] = field(default_factory=dict)
    differences: Differences = field(default_factory=dict)
    tolerances: dict[str, float] = field(default_factory=dict)
    scene: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    accuracy: dict[str, Any] = field(default_factory=dict)  # Against labels.
    parts: dict[str, str] = field(default_factory=dict)  # Each camera's and model's `status`.

    @property
    def passed(self) -> bool:
        return self.status not in ("failed", "error")

    def headline(self) -> str:
        count = self.objects.get("golden", 0)
        objects = f"{counted(count, 'object')} in " * bool(count)
        scope = f" Compared {objects}{counted(self.frames_compared, 'frame')}."
        said = {
            "passed": f"Passed.{scope}",
            "failed": "Failed." + scope * bool(self.frames_compared),
            "updated": "Updated: this run is now the golden one.",
            "recorded": "Recorded. There was no golden run to compare with.",
            "error": "Could not run.",
        }
        return said[self.status]

    def accuracy_lines(self) -> list[str]:
        lines = []
        for kind, measure in (("boxes", "mAP"), ("masks", "mIoU")):
            sides = {side: own[measure] for side, own in self.accuracy.get(kind, {}).items()}
            if (now := sides.get("now")) is None:
                continue
            frames = counted(self.accuracy["frames"], "labelled frame")
            line = (
                f"On {frames}, {measure}{' above the threshold' * (kind == 'boxes')} is {now:.1f}"
            )
            if (old := sides.get("golden")) is not None:
                limit = self.tolerances["max_accuracy_drop"]
                word = (
                    "better" if now - old > limit else "worse" if old - now > limit else "as good"
                )
                line += f", against {old:.1f} in the golden run, so this run is {word}"
            lines.append(f"{line}.")
        return lines

    def text(self) -> str:
        causes = [f"Likely cause: {cause}" for cause in self.causes[:1]]
        causes += [f"Also: {cause}" for cause in self.causes[1:]]
        reasons = [f"- {'Accepted: ' * self.passed}{reason}" for reason in self.reasons]
        notes = [f"Note: {note}" for note in self.notes]
        lines = [self.headline(), *reasons, *self.accuracy_lines(), *causes, *notes]
        return "\n".join(map(one_line, lines))


def latency_figures(latencies_ms: Sequence[float]) -> dict[str, float]:
    values = np.percentile(latencies_ms, [50, 90, 99, 100]).round(3).tolist()
    return dict(zip(("p50", "p90", "p99", "max"), values, strict=True))


def judge(
    run: dict[str, Any], comparison: Comparison, pipeline: SerialPipeline, update: bool
) -> Verdict:
    golden = comparison.golden
    blocking = list(
        about_the_run(run, comparison.tolerances.max_latency_ms, bool(golden or update))
    )
    verdict = Verdict(
        "recorded",
        frames_compared=comparison.compared,
        objects=comparison.total.figures(),
        classes={name: tally.figures() for name, tally in sorted(comparison.classes.items())},
        tolerances=asdict(comparison.tolerances),
        scene=comparison.scene.figures(),
        accuracy=comparison.labelled.figures() if comparison.labelled else {},
    )
    problems, fails = about_problems(run, comparison.tolerances)
    (blocking if fails else verdict.notes).extend(problems)
    verdict.notes += run.get("advice", []) + run.get("tag_notes", [])
    if pipeline.model.task.has_boxes:
        verdict.notes += about_emptiness(comparison, update)
    if golden:
        objects = _by_labels(verdict, comparison, list(about_objects(comparison)))
        scene = list(about_the_scene(comparison.scene, comparison.tolerances))
        verdict.reasons = [
            *about_frames(comparison, golden, run),
            *objects,
            *about_data(comparison),
            *scene,
        ]
        verdict.notes += () if update else about_unchecked(comparison.scene, run)
        verdict.differences = differences(golden.about, run)
        verdict.status = "failed" if verdict.reasons else "passed"
        if objects:
            swapped = colours_are_swapped(pipeline, comparison)
            seen = [name for name, figures in verdict.classes.items() if figures["golden"]]
            verdict.causes = likely_causes(verdict.differences, swapped, seen)
        elif scene:
            verdict.causes = [] if fails else scene_causes(verdict.differences)
        elif verdict.reasons:  # No threshold or GPU decides which frames there are.
            chosen = {k: v for k, v in verdict.differences.items() if k.startswith("selection.")}
            verdict.causes = likely_causes(chosen) if chosen else []
        if (older := older_rules(golden.about, run)) and scene:
            others = verdict.causes if objects or verdict.differences.keys() - {"amr_trt"} else []
            verdict.causes = [*others, older] if objects else [older, *others]
        elif older and not update:
            verdict.notes.append(older)
    if blocking:
        kept = ["The golden run was not updated."] * update
        verdict.status, verdict.reasons = "failed", blocking + verdict.reasons + kept
    elif update:
        verdict.status = "updated"
    verdict.reasons.sort(key=lambda reason: not reason.startswith(LOST_PEOPLE))
    return verdict


def _by_labels(verdict: Verdict, comparison: Comparison, reasons: list[str]) -> list[str]:
    """Takes the `reasons` for which the objects fail without labels, and gives those with them."""
    labelled, limits = comparison.labelled, comparison.tolerances
    findings: list[tuple[str, bool]] = []
    if labelled and labelled.judges_boxes:
        changes = [f"{verdict.objects[kind]:,} {kind}" for kind in KINDS if verdict.objects[kind]]
        if reasons or changes:  # In a small set, flicker alone can cost points.
            findings += about_accuracy(verdict.accuracy["boxes"], limits)
        if reasons and changes:
            differ = f"Objects differ from the golden run ({', '.join(changes)})"
            verdict.notes.append(f"{differ}, so the labels decide.")
        reasons = list(about_losses(comparison))
    if labelled and labelled.judges_masks:
        comparison.scene.checks.pop(f"The mask `{labelled.head}` changed", None)
        findings += about_accuracy(verdict.accuracy["masks"], limits)
    verdict.notes += [text for text, fails in findings if not fails]
    return reasons + [text for text, fails in findings if fails]


def combined(verdicts: Mapping[str, Verdict], update: bool) -> Verdict:
    """Of all of a robot's cameras and models, whose golden runs are replaced together or not."""
    statuses = [verdict.status for verdict in verdicts.values()]
    whole = Verdict(min(statuses, key=["failed", "updated", "passed", "recorded"].index))
    for name, verdict in verdicts.items():
        if verdict.status == whole.status:
            whole.reasons += [f"{name}: {reason}" for reason in verdict.reasons]
            whole.causes += [f"{name}: {cause}" for cause in verdict.causes]
        elif update:
            verdict.status = "failed"
            verdict.reasons.append("The golden run was not updated, since another part failed.")
        whole.notes += [f"{name}: {note}" for note in verdict.accuracy_lines() + verdict.notes]
        whole.frames_compared += verdict.frames_compared
        whole.parts[name] = verdict.status
    whole.reasons.sort(key=lambda reason: LOST_PEOPLE not in reason)
    for key in ("golden", "now"):
        whole.objects[key] = sum(verdict.objects.get(key, 0) for verdict in verdicts.values())
    return whole


def junit(verdicts: Mapping[str, Verdict]) -> bytes:
    """A test for each recording. One that was compared with nothing is skipped, never passed."""
    statuses = [verdict.status for verdict in verdicts.values()]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="amr-trt", tests=str(len(statuses)))
    for status, name in (("failed", "failures"), ("error", "errors"), ("recorded", "skipped")):
        suite.set(name, str(statuses.count(status)))
    for name, verdict in verdicts.items():
        case = ElementTree.SubElement(suite, "testcase", classname="amr-trt.replay", name=name)
        detail = ElementTree.SubElement(case, _TAGS.get(verdict.status, "system-out"))
        detail.text = verdict.text()
        if verdict.status in _TAGS:
            detail.set("message", " ".join(verdict.reasons[:1] + verdict.causes[:1]) or detail.text)
    ElementTree.indent(root)
    text = _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'.encode()
