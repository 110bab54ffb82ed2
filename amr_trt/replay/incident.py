"""An incident's own settings as a replay's, and whether the replay gives what the robot gave."""

import json
import logging
import math
import os
import shlex
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from amr_trt.core.cdr import unpack_header
from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.files import shipped_folder
from amr_trt.core.options import AUTO, Option, check_section, read_yaml
from amr_trt.core.results import Named, Thresholds, threshold
from amr_trt.model.description import chosen_score
from amr_trt.model.load import load_model, locate, takes_prompts
from amr_trt.model.manifest import is_manifest
from amr_trt.pipeline.params_files import check_names
from amr_trt.replay.candidate import names_a_model
from amr_trt.replay.golden import StoredFrame
from amr_trt.replay.robot import RobotPart
from amr_trt.replay.scene.settings import BY_NAME, REPLAY_OPTIONS, ReplayedScene
from amr_trt.replay.scene.topics import choose_topics
from amr_trt.replay.store import Line
from amr_trt.replay.tolerances import Tolerances
from amr_trt.scene.config import SCENE_OPTIONS
from amr_trt.sensors.camera.messages import IMAGE, unpack_image
from amr_trt.sensors.lidar.config import LIDAR_OPTIONS
from amr_trt.sources.bags.bag import Bag
from amr_trt.sources.bags.incidents import JOINT_SCENE, Setup, is_masked, read_setups
from amr_trt.sources.bags.message import Message, fields_of
from amr_trt.sources.bags.writer import output_types
from amr_trt.sources.recording import open_recording
from amr_trt.tasks.boxes.comparison import SCORE_SLACK, left_over, numbered, pair_up, twins
from amr_trt.tasks.boxes.messages import DETECTIONS
from amr_trt.tasks.segmentation.comparison import as_stored, same_numbers

# An incident may come from anywhere. So it chooses no library, no flag of the compiler, no file
# but a model that has its hash, and nothing that decides a verdict.
_TAKEN = {"topic", "rotation", "bit_depth", "covered_s", "frozen_s", "score", "iou", "classes"}
_TAKEN |= {"model", "precision", "optimization_level", "fp32_layers", "strongly_typed", "shapes"}
_TAKEN |= {"class_scores", "prompts", "backend", *REPLAY_OPTIONS} - {"calibration"}
_PLACING = ("detections_3d", "obstacles", "speed_limit")
_MASKED = "People are masked in this incident, so a replay cannot see what the robot saw."
_JOINT = (
    "Several models fed the robot's 3D boxes, obstacles and speed limit, and the release that "
    "saved this did not store how. To repeat those, add `--config` with the robot's parameter file."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Likeness:
    """`reproduced` is None where no frame could be compared."""

    reproduced: bool | None
    frames_compared: int
    frames_different: int
    text: str


def recorded_parts(
    path: Path, given: dict[str, Any], options: Mapping[str, Option]
) -> list[RobotPart]:
    """The `given` settings; and if `path` is an incident, the robot's for the rest.

    Where several models or cameras fed one scene, each is a part, as in a robot's config. A model
    that is given as a file of theirs is then taken out of `given`.
    """
    alone = RobotPart("", "", (), given)
    if not (setups := read_setups(path)):
        return [alone]
    topics = {topic.name for topic in Bag(path).counts}
    setups = [setup for setup in setups if str(setup.settings.get("topic")) in topics]
    if (masked := is_masked(path)) and not setups:
        raise UserError(
            f"{path} was saved with `mask_people`, and none of its frames could be masked, so it "
            "has none to replay. Its health and results open in any viewer of MCAP."
        )
    if masked:
        log.warning("%s: %s", path.name, _MASKED)
    if not (fitting := _on(given.get("topic", ""), setups)):
        return [alone]
    sha256 = ""
    if "model" in given and len(setups) > 1:
        with suppress(UserError):  # The run will say what is wrong with it.
            sha256 = load_model(given["model"]).sha256
    setup = _running(sha256, given.get("prompts", ()), fitting)
    run = [each for each in (fitting if given.get("topic") else setups) if each.scene]
    several = any(each.camera != setup.camera or each.settings.get(JOINT_SCENE) for each in run)
    if setup.scene and several:
        run.sort(key=lambda each: each.rank)
        parts = _joint_parts(path, run, sha256, given, options, topics)
    else:
        run, recorded = [setup], _recorded(path, setup, setup.settings, given, options, topics)
        if "model" in given and not takes_prompts(given["model"]):
            recorded.pop("prompts", None)
        for key in filter(recorded.get, ("model", "floor_model")):
            flag = f"--{key.replace('_', '-')}"
            recorded[key] = _find_model(path, flag, recorded[key], str(setup.sha256.get(key)))
        parts = [alone._replace(settings=recorded | given)]
    cameras = dict.fromkeys(each.settings["topic"] for each in run)
    log.info("Replaying %s with the robot's settings.", " and ".join(cameras))
    for other in (other for other in setups if other not in run):
        topic, model = other.settings["topic"], other.settings.get("model")
        flags = ["--topic", str(topic), "--model", str(model)]
        flags += ["--prompts", *prompts] if (prompts := _prompts(other)) else []
        log.info("The incident also holds `%s`.", shlex.join(flags))
    if any(each.settings.get("plugins") for each in run) and "plugins" not in given:
        log.warning("The robot ran with `plugins`. An incident loads none, so give `--plugins`.")
    return parts


def _joint_parts(
    path: Path,
    setups: list[Setup],
    sha256: str,
    given: dict[str, Any],
    options: Mapping[str, Option],
    topics: set[str],
) -> list[RobotPart]:
    """`sha256` is that of the `given` model."""
    names = {name for setup in setups for name in (setup.camera, setup.model)}
    check_names(tuple(names - {""}), str(path))  # They become folders.
    candidate, floor = given.get("model", ""), given.pop("floor_model", "")
    if floor and not any(setup.scene.get("floor_model") for setup in setups):
        raise UserError("The robot had no floor model to replace. To add one, give `--config`.")
    # What the user gives need not be looked for.
    files = {
        s.model: given.pop("model", candidate) for s in setups if s.sha256.get("model") == sha256
    }
    if named := names_a_model(candidate):
        files[named] = candidate.removeprefix(f"{named}=")
    elif len({setup.model for setup in setups}) == 1:
        files[setups[0].model] = candidate
    files |= {str(setup.scene.get("floor_model")): floor for setup in setups if floor}
    flags = {key: value for key, value in given.items() if key not in ("model", "prompts")}
    parts = []
    for setup in setups:
        own = _recorded(path, setup, setup.settings | setup.scene, flags, options, topics)
        for key in setup.scene.keys() & BY_NAME:
            own[key] = SCENE_OPTIONS[key].check(setup.scene[key], f"{path}: its `{key}`")
        flag = "--model" + f" {setup.model}=FILE" * bool(setup.model)
        own["model"] = files.get(setup.model) or _find_model(
            path, flag, own.get("model", ""), str(setup.sha256.get("model"))
        )
        models = tuple(other.model for other in setups if other.camera == setup.camera)
        parts.append(RobotPart(setup.camera, setup.model, models, own))
    lidars = next(filter(None, (part.settings.get("lidars") for part in parts)), ())
    return [part._replace(settings={**part.settings, "lidars": lidars}) for part in parts]


def _recorded(
    path: Path,
    setup: Setup,
    stored: Mapping[str, Any],
    given: Mapping[str, Any],
    options: Mapping[str, Option],
    topics: set[str],
) -> dict[str, Any]:
    """Those of the `stored` settings that are not `given`, and that this file can replay."""
    recorded = {
        key: options[key].check(value, f"{path}: its `{key}`")
        for key, value in stored.items()
        if key in _TAKEN and key not in given
    }
    if recorded.get("score") == chosen_score(AUTO, bool(_prompts(setup))):
        del recorded["score"]  # Another model may have another default.
    if recorded.get("backend") != "cpu":  # This machine may have no GPU.
        recorded.pop("backend", None)
    if "people_stale_s" in recorded:  # A gap that the robot never had is no fault.
        stale_s = recorded["people_stale_s"] + math.ceil(setup.thinned_s * 10) / 10
        recorded["people_stale_s"] = stale_s
    _drop_unusable(path, recorded, given, topics)
    if any({**recorded, **given}.get(key) for key in (*_PLACING, "draw_lidar")):
        recorded["lidars"] = _recorded_lidars(path, stored.get("lidars", []), topics)
    return recorded


def has_its_models(path: Path) -> bool:
    """Whether it is an incident that can be replayed with no `model`."""
    with suppress(UserError):
        for setup in (setups := read_setups(path)):
            _find_model(path, "", str(setup.settings.get("model")), str(setup.sha256.get("model")))
        return bool(setups)
    return False


def _recorded_lidars(path: Path, stored: object, topics: set[str]) -> list[dict[str, Any]]:
    lidars = []
    for own in Option(dict, (), many=True).check(stored, where := f"{path}: its `lidars`"):
        known = {key: own[key] for key in LIDAR_OPTIONS if key in own}  # A later release has more.
        lidars.append(check_section(known, LIDAR_OPTIONS, where))
        if lidars[-1]["lidar_topic"] not in topics:
            log.warning("The incident holds no sweep of %s.", lidars.pop()["lidar_topic"])
    return lidars


def _on(topic: str, setups: list[Setup]) -> list[Setup]:
    """Those of that topic, or else of the first."""
    named = [(str(setup.settings.get("topic")).strip("/"), setup) for setup in setups]
    return [setup for name, setup in named if name == (topic.strip("/") or named[0][0])]


def _running(sha256: str, prompts: Sequence[str], setups: list[Setup]) -> Setup:
    """Two models may have the same weights, and differ in their prompts."""
    alike = [setup for setup in setups if setup.sha256.get("model") == sha256]
    alike = alike or [setup for setup in setups if prompts and _prompts(setup)] or setups
    return next((setup for setup in alike if _prompts(setup) == [*prompts]), alike[0])


def _prompts(setup: Setup) -> list[str]:
    stored = setup.settings.get("prompts")
    return [*map(str, stored)] if isinstance(stored, list) else []


def _drop_unusable(
    path: Path, recorded: dict[str, Any], given: Mapping[str, Any], topics: set[str]
) -> None:
    """What needs an input that the robot had lost, or a setting that the user has turned off."""

    def is_on(key: str) -> bool:
        return bool(given.get(key, recorded.get(key)))

    def drop(*keys: str) -> None:
        for key in keys:
            recorded.pop(key, None)

    def drop_dependents() -> None:
        if not any(map(is_on, _PLACING)):
            drop("depth")
        if not is_on("depth"):
            drop("depth_topic")
        if not is_on("track"):
            drop("infer_every", "infer_on_change")
        if not is_on("camera_xyz_m"):
            drop("camera_rpy_deg")

    drop_dependents()
    if recorded.get("depth") and recorded.get("depth_topic") not in topics:
        cause = "No depth reached the robot during the incident"
        cause = "A masked incident holds no depth" if is_masked(path) else cause
        log.warning("%s, so none is replayed.", cause)
        drop("depth", "depth_topic")
    if (info := recorded.get("camera_info_topic")) and info not in topics:
        drop("camera_info_topic")
        lack = "" if "calibration" in given else f"Nothing came on {info}."
    else:
        lack = ""
    if not any(recorded.get(key) for key in (*_PLACING, "floor_model")):
        return
    settings = {**recorded, **given, "lidar": False, "draw_lidar": False}  # Those come later.
    recording, scene = open_recording(path, settings["topic"]), ReplayedScene.among(settings)
    try:
        choose_topics(recording, scene)
    except UserError as error:
        lack = lack or str(error)
    if lack:
        log.warning("The robot's scene is not replayed. %s", lack)
        drop(*_PLACING, "floor_model")
        drop_dependents()


def _find_model(incident: Path, flag: str, name: str, sha256: str) -> str:
    """Where the robot had it, or else beside the incident, or in the working folder."""
    base = os.path.basename(name)
    places = [name, str(incident.absolute().with_name(base or "_")), os.path.abspath(base)]
    causes = []
    for place in dict.fromkeys(places):
        if (cause := _unfit(place, sha256)) == "":
            return place
        causes += [f"{place} {cause}."] * bool(cause)
    raise UserError(
        f"{incident.name} was recorded with the model {name} (sha256 {sha256[:12]}…). "
        f"{' '.join(causes) or 'It is not on this machine. Put it beside the incident.'} You can "
        f"also give it, or another, with `{flag}`, or all of the robot's with `--config`."
    )


def _unfit(name: str, sha256: str) -> str | None:
    """Why it cannot be loaded unasked; or None if it is not there."""
    try:
        path = locate(name)
    except (UserError, OSError, ValueError, RuntimeError):
        return None
    try:
        weights = path.name
        if is_manifest(path):
            manifest = read_yaml(path)  # As plain data: to load it would run its family.
            weights = str(manifest.get("source"))
            if path.parent == shipped_folder("models"):
                return "has another hash" * (manifest.get("sha256") != sha256)
            if ":" in str(manifest.get("family")):
                return "runs code of its own, so only you can choose it"
            if "://" in weights:
                return "downloads its weights, so only you can choose it"
        if not weights.lower().endswith((".onnx", ".safetensors")):
            return "is no ONNX model. An engine can hold code, so only you can choose it"
        return "has another hash" * (load_model(name).sha256 != sha256)
    except UserError as error:
        return f"does not load: {str(error).rstrip('.')}"


def compare_with_robot(path: Path, run: Mapping[str, Any], out: Path) -> Likeness | None:
    """Of the run that is stored in `out`. It is None unless `path` has the robot's settings."""
    setups, pairs = read_setups(path), {}
    for folder, own in run.get("parts", {"": run}).items():
        if fitting := _on(own["selection"]["topic"] or "?", setups):
            named = [s for s in fitting if RobotPart(s.camera, s.model, (), {}).folder == folder]
            prompts = own["settings"].get("prompts", [])
            pairs[folder] = _running(own["model"]["sha256"], prompts, named or fitting), own
    if not pairs:
        return None
    if is_masked(path):
        return Likeness(None, 0, 0, f"{_MASKED} Nothing was compared with the robot's results.")
    bag, alike, notes = Bag(path), [], []
    for folder, (setup, own) in pairs.items():
        frames, answered = _frames_alike(bag, setup, own, out / folder)
        alike += frames
        notes += [f"{folder}: " * bool(folder) + note for note in _notes(setup, own, answered)]
    if "parts" not in run and any(s.settings.get(JOINT_SCENE) and not s.scene for s in fitting):
        notes.append(_JOINT)
    different = alike.count(False)
    if not alike:
        text = "No frame here has a result of the robot's, so nothing was compared with it."
    elif different:
        text = (
            f"Not reproduced: {different} of {len(alike)} frames differ from the robot's results."
        )
    else:
        text = f"Reproduced: all {len(alike)} frames compared give the robot's results."
    return Likeness(
        not different if alike else None, len(alike), different, " ".join([text, *notes])
    )


def _frames_alike(
    bag: Bag, setup: Setup, run: Mapping[str, Any], out: Path
) -> tuple[list[bool], int]:
    """For each frame that can be compared; and how many the robot answered."""
    topics = {setup.detections: DETECTIONS, **dict.fromkeys(map(str, setup.masks.values()), IMAGE)}
    published: defaultdict[tuple[str, int], deque[Message]] = defaultdict(deque)
    for message in bag.messages(t for t in bag.counts if topics.get(t.name) == t.type):
        with suppress(FrameError):
            published[message.topic.name, unpack_header(message.cdr())[0]].append(message)
    answered = len({stamp_ns for _, stamp_ns in published})
    # A box this close to the threshold may come and go with a GPU's rounding.
    exact = setup.settings.get("backend") == run["hardware"]["backend"] == "cpu"
    scores = run["settings"]["score"], setup.settings.get("score")
    slack = 1e-3 if exact else SCORE_SLACK
    own = {label: n + slack for label, n in run["settings"].get("class_scores", {}).items()}
    score = Thresholds(min(s for s in scores if isinstance(s, float)) + slack, own)
    skipped, alike = {*setup.earlier_ns, *setup.predicted_ns}, []
    with (out / "detections.jsonl").open("rb") as lines:
        for line in map(json.loads, lines):
            stamp_ns = line["stamp_ns"]
            robots = {t: found.popleft() for t in topics if (found := published[t, stamp_ns])}
            if stamp_ns not in skipped and not line.get("age_ms"):
                checks = list(_checks(line, robots, setup, score))
                alike += [all(checks)] * bool(checks)
    return alike, answered


def _notes(setup: Setup, run: Mapping[str, Any], answered: int) -> Iterator[str]:
    if setup.sha256.get("model") != run["model"]["sha256"]:
        yield f"The robot ran another model, {setup.settings.get('model')}."
    elif _prompts(setup) != run["settings"].get("prompts", []):
        yield f"The robot had other prompts: {', '.join(_prompts(setup))}."
    if setup.earlier_ns:
        yield (
            f"Its model or settings changed after the first {len(setup.earlier_ns)} frames, which "
            "were not compared."
        )
    if run.get("scene") and answered > run["frames"] + 1:  # The first result may lack its frame.
        yield (
            f"It saw {answered} frames and this replay {run['frames']}, so tracks, obstacles and "
            "speed limits can differ from its own, which are in the incident."
        )


def _checks(
    line: Line, robots: Mapping[str, Message], setup: Setup, score: Thresholds
) -> Iterator[bool]:
    """For each result that both have, whether they differ only as two back ends may."""
    ours = StoredFrame.of(line)
    with suppress(FrameError):
        if message := robots.get(setup.detections):
            first, second = numbered(*(sides := ([*_boxes(message)], ours.found)))
            pairs = pair_up(first, second, twins(first, second), Tolerances.min_iou)
            rows = zip(sides, left_over(first, second, pairs), strict=True)
            alone = (side[row] for side, left in rows for row in left)
            yield all(one.score <= threshold(score, one.label) for one in alone)
        for mask in ours.scene.masks:
            if message := robots.get(str(setup.masks.get(mask.name))):
                image = unpack_image(message.cdr(), "", 0).image
                theirs = as_stored(replace(mask, classes=image.data.reshape(-1, image.step)))
                yield same_numbers(theirs, mask, Tolerances.max_mask_change)


def _boxes(message: Message) -> Iterator[Named]:
    output_types()
    for detection in fields_of(message).detections:
        box, centre = detection.bbox, detection.bbox.center.position
        x, y, dx, dy = centre.x, centre.y, box.size_x / 2, box.size_y / 2
        for best in (result.hypothesis for result in detection.results[:1]):
            yield Named(best.class_id, best.score, (x - dx, y - dy, x + dx, y + dy))
