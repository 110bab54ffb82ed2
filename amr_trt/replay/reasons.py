"""Why a run fails, in sentences, and what one that passes must still say."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from amr_trt.core.errors import one_line
from amr_trt.replay.comparison import ClassTally, Comparison
from amr_trt.replay.golden import Golden, StoredFrame
from amr_trt.replay.scene.comparison import IDS, SceneComparison
from amr_trt.replay.tolerances import Tolerances
from amr_trt.tasks.boxes.people import Flicker

LOST_PEOPLE = "People are lost"
_STEADY_PAIRS = 16  # The mean score of fewer is noisier, and gets that much more room.
_NAMED = 4
_CAUSES_LISTED = 3
_SYSTEMATIC_SHIFT = 0.05
_DIRECTIONS = (("right", "left"), ("down", "up"), ("wider", "narrower"), ("taller", "shorter"))


def where(frame: StoredFrame) -> str:
    return one_line(frame.source) + (f" at {frame.stamp_ns / 1e9:.3f} s" if frame.stamp_ns else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def some(items: list[str]) -> str:
    more = f", and {len(items) - _NAMED} more" if len(items) > _NAMED else ""
    return ", ".join(items[:_NAMED]) + more


def about_the_run(run: dict[str, Any], budget_ms: float, judged: bool) -> Iterator[str]:
    """What needs no golden, and what `--update` therefore cannot accept."""
    # A video only hints at its length, so a replay that judges nothing just warns of it.
    if run["cut_off"] and (judged or run["selection"]["topic"]):
        yield f"This run is not complete. {run['cut_off']}"
    if budget_ms and (p99 := run["latency_ms"]["p99"]) > budget_ms:
        yield f"Latency is {p99:g} ms at the 99th percentile, over the budget of {budget_ms:g} ms."


def about_frames(comparison: Comparison, golden: Golden, run: dict[str, Any]) -> Iterator[str]:
    (missing, first), extra = golden.untaken(), comparison.first_extra
    dropped = run["dropped"]
    if golden.about.get("cut_off"):
        yield "The golden run is of a cut-off recording. Record it again, from a whole one."
    if not comparison.compared and first and extra:
        yield (
            f"Nothing to compare: no frame has the topic and stamp of a golden one. The golden run "
            f"starts with {where(first)}, and this one with {where(extra)}."
        )
    else:
        if first:
            total = counted(missing + comparison.compared, "frame")
            yield f"Missing frames: {missing:,} of the golden run's {total}, from {where(first)}."
        if extra:
            yield (
                f"Frames that the golden run lacks, so nothing checks them: "
                f"{comparison.frames - comparison.compared:,}, from {where(extra)}."
            )
    if len(dropped) > len(golden.about["dropped"]):
        example = next((d for d in dropped if d not in golden.about["dropped"]), dropped[0])
        yield (
            f"{counted(len(dropped), 'frame')} gave no result, against "
            f"{len(golden.about['dropped'])} before. {example['source']}: {example['reason']}"
        )


def about_emptiness(comparison: Comparison, update: bool) -> Iterator[str]:
    """An empty aisle guards against phantoms. Nobody should take its pass for more than that."""
    compared = bool(comparison.compared) and not update
    if not (comparison.total.golden if compared else comparison.total.now):
        yield (
            f"{'The golden run' if compared or update else 'This run'} holds no object. It can "
            "show that none appears, but not that any is still found."
        )


def about_data(comparison: Comparison) -> Iterator[str]:
    """What a task finds besides boxes and masks. The task has allowed for rounding already."""
    if comparison.first_data_change:
        how, frame = comparison.first_data_change
        frames = counted(comparison.data_changes, "frame")
        yield f"The result changed in {frames}. In the first, {where(frame)}, {how}."


def about_objects(comparison: Comparison) -> Iterator[str]:
    limits, total, classes = comparison.tolerances, comparison.total, comparison.classes

    def over(kind: str, limit: float, detail: str = "") -> Iterator[str]:
        percent = 100 * total.kinds[kind] / max(total.golden, 1)
        if percent > limit:
            ranked = sorted(classes.items(), key=lambda item: -item[1].kinds[kind])
            names = [f"{name} {t.kinds[kind]:,}" for name, t in ranked if t.kinds[kind]]
            shown = f"{percent:.3g}" if percent < 100 else f"{percent:,.0f}"
            yield (
                f"{counted(total.kinds[kind], 'object')} {kind}: {shown}%, over the limit of "
                f"{limit:g}% ({detail or some(names)})."
            )

    hit = [(n, t) for n, t in classes.items() if _class_is_hit(t, limits.max_class_missing)]
    hit.sort(key=lambda item: -_lost(item[1]))
    if gone := [f"{name} ({t.golden:,} before)" for name, t in hit if not t.now]:
        yield f"No longer found at all: {some(gone)}."
    if thinned := [f"{name} ({_lost(t):,} of {t.golden:,})" for name, t in hit if t.now]:
        yield f"Over {limits.max_class_missing:g}% of a class is lost: {some(thinned)}."
    yield from over("missing", limits.max_missing)
    yield from about_losses(comparison)
    most = limits.max_one_way
    if most < 100 and comparison.flicker.one_way(most) and not comparison.people.fade(most):
        yield _one_way("objects", comparison.flicker)
    yield from over("new", limits.max_new)
    swaps = [f"{old} to {new} {n:,}" for (old, new), n in comparison.relabels.most_common()]
    yield from over("relabelled", limits.max_relabelled, some(swaps))
    yield from over("moved", limits.max_moved, _shift(comparison.mean_shift()))
    yield from _about_scores(comparison)


def about_losses(comparison: Comparison) -> Iterator[str]:
    """What fails even a better model. Flicker can take the faint people away a few at a time."""
    limits, people, labelled = comparison.tolerances, comparison.people, comparison.labelled
    if comparison.surest_person:
        score, label, frame = comparison.surest_person
        counts = []
        if labelled and (lost := comparison.labelled_lost):
            counts += [f"{lost:,} of the {labelled.people_found:,} labelled ones who were found"]
        if people.lost and limits.sure_score < 1:
            outside = " where there are no labels" * bool(labelled)
            counts += [f"{people.lost:,} of {people.clear:,} who were clearly seen{outside}"]
        example = f"{label} ({score:.2f}) in {where(frame)}"
        yield f"{LOST_PEOPLE}: {' and '.join(counts)}, such as {example}."
    if comparison.surest_loss:
        score, label, frame = comparison.surest_loss
        yield (
            f"{counted(comparison.sure_losses, 'object')} missing that had a score above "
            f"{limits.sure_score:g}, such as {label} ({score:.2f}) in {where(frame)}."
        )
    if limits.max_one_way < 100:
        if people.fade(limits.max_one_way):
            yield _one_way("people", people.flicker)
        if labelled and labelled.faint.one_way(0) > 0:
            yield _one_way("labelled people", labelled.faint)


def _one_way(name: str, flicker: Flicker) -> str:
    return (
        f"Flicker goes one way: of {flicker.seen:,} {name}, {flicker.went:,} faint ones went "
        f"and {flicker.came:,} came."
    )


def _about_scores(comparison: Comparison) -> Iterator[str]:
    total, limit = comparison.total, comparison.tolerances.max_score_drift
    drifts = {
        name: t.drift / t.pairs
        for name, t in comparison.classes.items()
        if abs(t.drift) > limit * max(t.pairs, math.sqrt(_STEADY_PAIRS * t.pairs))
    }
    ranked = sorted(drifts.items(), key=lambda item: -abs(item[1]))
    if total.pairs and total.spread / total.pairs > limit:
        yield (
            f"Scores changed by {total.spread / total.pairs:.3f} on average, over {limit:g}; "
            f"their mean drifted by {total.drift / total.pairs:+.3f}."
        )
    if drifted := [f"{name} {drift:+.3f}" for name, drift in ranked]:
        yield f"A class's mean score drifted by over {limit:g}: {some(drifted)}."


def _lost(tally: ClassTally) -> int:
    return tally.kinds["missing"] + tally.kinds["relabelled"]


def _class_is_hit(tally: ClassTally, percent: float) -> bool:
    """One object of a rare class may be a close call between two labels."""
    if tally.kinds["missing"] and not tally.now:
        return percent < 100
    return _lost(tally) > max(1, tally.golden * percent / 100)


def _shift(shares: list[float]) -> str:
    parts = [
        f"{abs(share):.0%} {words[share < 0]}"
        for share, words in zip(shares, _DIRECTIONS, strict=True)
        if abs(share) > _SYSTEMATIC_SHIFT
    ]
    return f"boxes shifted {' and '.join(parts)}, as a mean share of their size" if parts else ""


def about_problems(run: Mapping[str, Any], limits: Tolerances) -> tuple[list[str], bool]:
    """The inputs that were missing or did not fit, and whether they fail the run."""
    problems = run.get("problems", {"frames": 0, "longest_s": 0, "causes": []})
    texts = [
        f"In {cause['frames']:,} of {counted(run['frames'], 'frame')}: {cause['reason']}"
        for cause in problems["causes"][:_CAUSES_LISTED]
    ]
    if problems["frames"] == run["frames"]:
        return texts, True
    if fails := problems["longest_s"] > limits.max_gap_s:
        gap = f"{problems['longest_s']:g} s on end, over `max_gap_s` ({limits.max_gap_s:g})"
        texts.append(f"That lasted for {gap}.")
    return texts, fails


def about_the_scene(scene: SceneComparison, limits: Tolerances) -> Iterator[str]:
    if scene.first_lacking:
        lacked = [f"{name} ({counted(n, 'frame')})" for name, n in sorted(scene.lacked.items())]
        yield (
            f"This run lacks what the golden run has: {', '.join(lacked)}, "
            f"from {where(scene.first_lacking)}."
        )
    if scene.lost_id and not scene.has_tracks:
        yield "This run lacks what the golden run has: track IDs."
    elif 100 * scene.lost_id > limits.max_id_switches * scene.with_id:
        yield f"{scene.lost_id:,} of {scene.with_id:,} boxes that had a track ID have none now."
    if 100 * scene.lost_velocity > limits.max_id_switches * scene.with_velocity:
        lost, had = scene.lost_velocity, scene.with_velocity
        yield f"{lost:,} of {had:,} boxes that had a velocity have none now."
    for name in failed_checks(scene, limits):
        check = scene.checks[name]
        assert check.worst
        example = f"{where(check.worst.now)}: {check.detail}."
        if name == IDS:
            (before, now), tracks = scene.switches.counts, scene.switches.tracks[0]
            yield (
                f"More ID switches: {now:,} that the golden run lacks, against {before:,} of its "
                f"own, in {counted(tracks, 'track')}. One is in {example}"
            )
        else:
            lasted = f", lasting {check.lasted_s:.1f} s" * (check.lasted_s > 0)
            frames = f"{check.changed:,} of {counted(check.compared, 'frame')}"
            yield f"{name}, in {frames}{lasted}. The worst is {example}"


def older_rules(golden: Mapping[str, Any], run: Mapping[str, Any]) -> str:
    """Empty unless the golden run measured its scene before obstacles were remembered."""
    measured = {"obstacles", "speed_limit", "detections_3d"} & golden.get("scene", {}).keys()
    if not measured or run.get("scene_rules") in (None, golden.get("scene_rules")):
        return ""
    return (
        "The golden run is from before amr_trt remembered obstacles. Since then, drops are marked "
        "and ramps are not, rays end at holes in depth, a box near the image's edge counts as cut, "
        "a foot that is far off or off the floor gives no range, "
        "and a person who has left the view holds the speed limit. Remembered marks are not "
        "compared. Check the report, and accept it with `--update`."
    )


def failed_checks(scene: SceneComparison, limits: Tolerances) -> list[str]:
    (before, now), tracks = scene.switches.counts, scene.switches.tracks[0]
    more_switches = 100 * (now - before) > limits.max_id_switches * tracks
    return [
        name
        for name, check in scene.checks.items()
        if (more_switches if name == IDS else check.fails(limits.max_changed_frames))
    ]


def about_unchecked(scene: SceneComparison, run: Mapping[str, Any]) -> Iterator[str]:
    names = sorted(scene.unchecked)
    if run.get("scene", {}).get("track") and not scene.had_tracks:
        names.append("track IDs")
    if names:
        yield f"Not checked where the golden run lacks them: {some(names)}. `--update` adds them."
