"""Why a run's scene fails, and what a run that passes must still say."""

from collections.abc import Iterator, Mapping
from typing import Any

from amr_trt.replay.changes import Tolerances
from amr_trt.replay.reasons import counted, some, where
from amr_trt.replay.scene.comparison import IDS, SceneComparison

_CAUSES_LISTED = 3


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
    if scene.lost_id and scene.lost_id == scene.with_id:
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
    if not measured or golden.get("scene_rules") == run.get("scene_rules"):
        return ""
    return (
        "The golden run is from before amr_trt remembered obstacles. Since then, drops are marked "
        "and ramps are not, rays end at holes in depth, a box near the image's edge counts as cut, "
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


def unchecked(scene: SceneComparison, run: Mapping[str, Any]) -> Iterator[str]:
    names = sorted(scene.unchecked)
    if run.get("scene", {}).get("track") and not scene.with_id:
        names.append("track IDs")
    if names:
        yield f"Not checked where the golden run lacks them: {some(names)}. `--update` adds them."
