"""`report.html` and the index of several. Each is one file with no script, and loads nothing."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any
from unicodedata import east_asian_width

import jinja2
import numpy as np
from numpy.typing import NDArray

from amr_trt.core.drawing import CaptionRoom
from amr_trt.core.image import Bytes
from amr_trt.core.results import Named, Result
from amr_trt.core.task import Task
from amr_trt.replay.causes import facts, shown
from amr_trt.replay.comparison import Comparison, Exhibit
from amr_trt.replay.golden import StoredFrame
from amr_trt.replay.reasons import LOST_PEOPLE, counted, failed_checks, some, where
from amr_trt.replay.scene.comparison import Moment, SceneComparison
from amr_trt.replay.scene.pictures import annotated, from_above, jpeg, scaled
from amr_trt.replay.tolerances import Tolerances
from amr_trt.replay.verdict import Verdict
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.records import Ints
from amr_trt.tasks.boxes.changes import KINDS, Change, harm
from amr_trt.tasks.boxes.masking import PeopleTrail

_EXHIBIT_SIDE, _MOMENT_SIDE, _PLAN_SIDE = 800, 640, 420
_SAMPLES, _SAMPLE_SIDE = 8, 640
_BARS = 200
_CHANGES_LISTED = 5
_NOTABLE_SCORE_CHANGE = 0.05

_Picture = Callable[[Exhibit | Moment], Bytes]  # Every frame on the page comes through this.


class Samples:
    """Frames to show where nothing is compared: the fullest of each stretch of the run."""

    def __init__(self) -> None:
        self.kept: dict[int, tuple[int, Result, StoredFrame]] = {}  # By stretch, after its number.
        self._frames, self._stretch = 0, 1

    def add(self, result: Result, now: StoredFrame) -> None:
        if self._frames == _SAMPLES * self._stretch:  # A run's length is known only at its end.
            by_interest = sorted(self.kept.items(), key=lambda item: len(item[1][2].found))
            self.kept = {stretch // 2: sample for stretch, sample in by_interest}
            self._stretch *= 2
        stretch, self._frames = self._frames // self._stretch, self._frames + 1
        if stretch not in self.kept or len(now.found) > len(self.kept[stretch][2].found):
            self.kept[stretch] = self._frames, replace(result, frame=result.frame.kept()), now


def index(title: str, verdicts: Mapping[str, Verdict], links: Mapping[str, str]) -> bytes:
    """What needs attention comes first. One that could not run has no link."""

    def urgency(item: tuple[str, Verdict]) -> tuple[bool, bool]:
        verdict = item[1]
        return verdict.passed, not any(LOST_PEOPLE in reason for reason in verdict.reasons)

    rows = sorted(verdicts.items(), key=urgency)
    page = _template("index").render(title=title, rows=rows, links=links)
    return page.encode(errors="replace")


def report(
    run: dict[str, Any],
    verdict: Verdict,
    comparison: Comparison,
    samples: Samples,
    latencies_ms: Sequence[float],
    people: PeopleTrail | None,
) -> bytes:
    def picture(frame: Exhibit | Moment) -> Bytes:
        return frame.bgr if people is None else people.masked(frame.number - 1, frame.bgr)

    starts = np.unique(np.linspace(0, comparison.frames, _BARS, endpoint=False).astype(int))
    ends = np.append(starts[1:], comparison.frames)

    def means(values: Sequence[int]) -> NDArray[np.float64]:
        sums: NDArray[np.float64] = np.add.reduceat(values, starts, dtype=float) / (ends - starts)
        return sums

    timeline = {name: means(values) for name, values in comparison.timeline.items()}
    found = timeline.pop("found")
    page = _template("report").render(
        run=run,
        golden=comparison.golden and comparison.golden.about,
        verdict=verdict,
        kinds=KINDS,
        exhibits=[_exhibit(exhibit, picture(exhibit)) for exhibit in comparison.worst()],
        samples=[
            _sample(*each, comparison.task, people) for _, each in sorted(samples.kept.items())
        ],
        classes=sorted(verdict.classes.items(), key=_worst_class_first),
        spans=list(zip((starts + 1).tolist(), ends.tolist(), strict=True)),
        moment=partial(_moment, comparison.stamps_ns),
        changes=timeline,
        found={"found": found},
        latency={"ms": np.maximum.reduceat(latencies_ms, starts)},
        scene=_scene_section(run, comparison.scene, comparison.tolerances, starts, picture),
        facts=facts(run),
        shown=shown,
        counted=counted,
    )
    return page.encode(errors="replace")  # A file's name need not be UTF-8.


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("amr_trt.replay", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(f"{name}.html.j2", globals={"LOST_PEOPLE": LOST_PEOPLE})


def _sample(
    number: int, result: Result, now: StoredFrame, task: Task, people: PeopleTrail | None
) -> dict[str, Any]:
    bgr, found = result.frame.payload.to_bgr(), result.detections
    plain = not (found.data or found.depth) and found.instances is None and found.keypoints is None
    if not (plain or found.has_boxes):  # A depth map shows people too, so it is masked as well.
        bgr = task.draw(bgr, result)
    bgr = bgr if people is None else people.masked(number - 1, bgr)
    scale = _SAMPLE_SIDE / max(bgr.shape[:2])
    if plain:
        bgr = annotated(scaled(bgr, scale), now, result.labels, scale)
    else:
        bgr = scaled(task.draw(bgr, result) if found.has_boxes else bgr, scale)
    labels = Counter(label for label, _, _ in now.found).most_common()
    listed = some([f"{label} {count}" for label, count in labels])
    return {"number": number, "where": where(now), "jpeg": jpeg(bgr), "found": listed}


def _moment(stamps_ns: Sequence[int], number: int) -> str:
    since_ns = stamps_ns[number - 1] - stamps_ns[0]
    return f"frame {number}" + (f" ({since_ns / 1e9:+.1f} s)" if since_ns else "")


def _worst_class_first(item: tuple[str, dict[str, Any]]) -> tuple[int, int]:
    figures = item[1]
    return -sum(figures[kind] for kind in KINDS), -max(figures["golden"], figures["now"])


def _exhibit(exhibit: Exhibit, bgr: Bytes) -> dict[str, Any]:
    height, width = bgr.shape[:2]
    small = scaled(bgr, min(_EXHIBIT_SIDE / max(width, height), 1))
    changes = [_with_drift(change) for change in exhibit.changes]
    changes.sort(key=lambda change: (change.old not in exhibit.lost, -harm([change])))
    notable = [change for change in changes if change.kind not in ("same", "flicker")]
    font = max(width / 42, height / 32)
    return {
        "font": font,
        "captions": {
            "old": _captions([(c.kind, c.old) for c in notable if c.old], font, width, height),
            "now": _captions([(c.kind, c.new) for c in notable if c.new], font, width, height),
        },
        "lost": len(exhibit.lost),
        "number": exhibit.number,
        "where": where(exhibit.frame),
        "width": width,
        "height": height,
        "jpeg": jpeg(small),
        "changes": changes,
        "listed": notable[:_CHANGES_LISTED],
        "unlisted": len(notable[_CHANGES_LISTED:]),
    }


def _captions(
    boxes: Sequence[tuple[str, Named]], font: float, width: int, height: int
) -> list[tuple[str, str, float, float, float]]:
    """Of those that have room: the kind, the text, its base line's start, and its length."""
    room, captions = CaptionRoom(width, height), []
    for kind, (label, score, box) in boxes:
        text = f"{label} {score:.2f}"
        length = font * sum(1 if east_asian_width(letter) in "WF" else 0.6 for letter in text)
        if place := room.place(box, length + font / 2, 1.35 * font):
            x, y = place[0] + font / 4, place[1] + font
            captions.append((kind, text, round(x, 2), round(y, 2), round(length, 2)))
    return captions


def _with_drift(change: Change) -> Change:
    kind, old, new = change
    drifted = kind == "same" and old and new and abs(new.score - old.score) > _NOTABLE_SCORE_CHANGE
    return change._replace(kind="rescored") if drifted else change


def _scene_section(
    run: Mapping[str, Any],
    scene: SceneComparison,
    limits: Tolerances,
    starts: Ints,
    picture: _Picture,
) -> dict[str, Any] | None:
    """`starts` are the first frames of the charts' bars. With no scene there is no section."""
    if not ("scene" in run or "masks" in run or "tags" in run):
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
        "summary": scene_summary(run),
        "checks": [(name, check, name in failed) for name, check in scene.checks.items()],
        "moments": [
            {**_scene_moment(moment, picture(moment), range_m), "captions": captions[number]}
            for number, moment in moments.items()
        ],
        "has_plans": any(moment.now.scene.spaces for moment in moments.values()),
        # A bar shows its frames' worst: the oldest inference, or else the least.
        "timeline": {
            unit: np.nan_to_num((np.fmax if "ms" in unit else np.fmin).reduceat(values, starts))
            for unit, values in scene.timeline.items()
        },
    }


def scene_summary(run: Mapping[str, Any]) -> str:
    parts = [f"{counted(run['tracks'], 'track')}."] if "tracks" in run else []
    parts += [f"{counted(run['tags_found'], 'tag')}."] if "tags" in run else []
    if reuse := run.get("reuse"):
        parts.append(
            f"{reuse['predicted']:,} of {counted(run['frames'], 'frame')} were predicted, from an "
            f"inference at most {reuse['oldest_ms']:g} ms old."
        )
    return " ".join(parts)


def _scene_moment(moment: Moment, bgr: Bytes, range_m: float) -> dict[str, Any]:
    scale = _MOMENT_SIDE / max(bgr.shape[:2])
    frames = moment.before, moment.now
    names = sorted({found.label for frame in frames if frame for found in frame.found})
    sides = {}
    for side, frame in zip(("Golden", "Now"), frames, strict=True):
        if frame:
            pictures = {"the frame": annotated(scaled(bgr, scale), frame, names, scale)}
            if any(other and other.scene.spaces for other in frames):
                pictures["from above"] = from_above(frame.scene, _PLAN_SIDE, range_m)
            sides[side] = [
                (alt, round(100 * picture.shape[1] / picture.shape[0]), jpeg(picture))
                for alt, picture in pictures.items()
            ]
    return {"number": moment.number, "where": where(moment.now), "sides": sides}
