"""A suite file: recordings, each with its golden run and its settings."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from amr_trt.core.errors import UserError, suggest
from amr_trt.core.options import Option, check_section, read_yaml
from amr_trt.core.output import current, tidy, writing_to
from amr_trt.model.load import DEFAULT_MODEL, takes_prompts
from amr_trt.pipeline import config
from amr_trt.replay.candidate import names_a_model, with_candidate
from amr_trt.replay.incident import has_its_models, recorded_parts
from amr_trt.replay.job import JUNIT, OUTPUT_OPTIONS, REPORT, SELECTION_OPTIONS, Job
from amr_trt.replay.robot import CAMERA, MODEL, PROCESS, ROBOT_OPTIONS, RobotFile, RobotPart
from amr_trt.replay.scene.settings import REPLAY_OPTIONS, ReplayedScene
from amr_trt.replay.store import FILES
from amr_trt.replay.tolerances import TOLERANCE_OPTIONS, Tolerances
from amr_trt.replay.workers import Assignment, run_order
from amr_trt.scene.tags.config import FINDING_OPTIONS, TagConfig
from amr_trt.sources.files import is_bag
from amr_trt.tasks.boxes.masking import MASK_OPTIONS

VERSION = 1
INDEX = "index.html"

_OWN = {**SELECTION_OPTIONS, **OUTPUT_OPTIONS, **MASK_OPTIONS}
_PIPELINE = {**MODEL, **config.SELECTION_OPTIONS, **PROCESS, **CAMERA}
SETTINGS = {**_PIPELINE, **ROBOT_OPTIONS, **_OWN, **REPLAY_OPTIONS, **FINDING_OPTIONS}
SETTINGS |= TOLERANCE_OPTIONS
_KEYS = {
    "version": Option(int, None, f"`version: {VERSION}`.", choices=(VERSION,)),
    "defaults": Option(dict, {}),
    "bags": Option(dict, None, "a list, each item with `bag` and `golden`.", many=True),
}
_BAG_KEYS = {
    "bag": Option(str, None, "the path of a bag, a video or a folder of pictures."),
    "golden": Option(str, None, "the folder of its golden run, which `--update` fills."),
    "name": Option(str, ""),
}


def make_job(
    name: str, path: Path, golden: Path | None, settings: Mapping[str, Any], folder: Path = Path()
) -> Job:
    """`settings` are those that the user gave, checked already. They win over those of a robot's
    config, whose paths start from `folder`, and over an incident's."""
    robot = RobotFile(**_among(settings, ROBOT_OPTIONS))
    given = dict(settings)
    parts = robot.parts(folder) if robot.config else recorded_parts(path, given, SETTINGS)
    if not parts[0].models:
        return _job(name, path, golden, parts[0])
    cameras = [*dict.fromkeys(part.camera for part in parts)]
    if len(cameras) > 1 and (given.get("topic") or (path.exists() and not is_bag(path))):
        raise UserError(
            f"{robot.config} has the cameras {', '.join(cameras)}, and this input is one camera's. "
            "Choose it with `cameras`, or give a bag and no `topic`."
        )
    candidate = given.pop("model", "")
    prompts = given.pop("prompts", ()) if candidate else ()
    unused = () if is_bag(path) else ("topic", "camera_info_topic", "depth_topic")
    jobs, prompted = [], [takes_prompts(part.settings.get("model", "")) for part in parts]
    for part, takes in zip(parts, prompted, strict=True):
        own = {key: value for key, value in part.settings.items() if key not in unused} | given
        if any(prompted) and not takes:  # They are meant for another of its models.
            own["prompts"] = part.settings.get("prompts", ())
        jobs.append(_job(part.folder, path, golden, part._replace(settings=own)))
    job = replace(jobs[0], name=name, parts=tuple(jobs) if len(jobs) > 1 else ())
    return with_candidate([job], candidate, prompts)[0] if candidate else job


def _among(settings: Mapping[str, Any], table: Mapping[str, Option]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key in table}


def _job(name: str, path: Path, golden: Path | None, part: RobotPart) -> Job:
    settings = part.settings
    pipeline = config.PipelineConfig.stated(_among(settings, _PIPELINE))
    camera = replace(pipeline.cameras[0], name=part.camera)
    model = replace(pipeline.models[0], name=part.model)
    return Job(
        name,
        path,
        replace(pipeline, cameras=(camera,), models=(model,)),
        golden,
        Tolerances(**_among(settings, TOLERANCE_OPTIONS)),
        scene=ReplayedScene.among(settings, part.models),
        tags=TagConfig(**_among(settings, FINDING_OPTIONS)),
        **_among(settings, _OWN),
    )


def read_jobs(path: Path, overrides: Mapping[str, Any], only: tuple[str, ...] = ()) -> list[Job]:
    """Paths come out absolute, as a job may run in another folder, or on another machine."""
    given, file, folder = read_yaml(path), str(path), path.absolute().parent
    if type(given.get("version")) is int and given["version"] > VERSION:
        raise UserError(
            f"{file}: `version` is {given['version']}, and this release reads up to {VERSION}. "
            "Upgrade amr_trt."
        )
    suite = check_section(given, _KEYS, file)
    if not suite["bags"]:
        raise UserError(f"{file}: `bags` is empty, so nothing would be tested. List a bag.")
    defaults = check_section(suite["defaults"], SETTINGS, file, "defaults.")
    options = {**_BAG_KEYS, **{k: replace(o, default=defaults[k]) for k, o in SETTINGS.items()}}
    overrides = _anchored(overrides, Path.cwd())
    candidate = overrides.pop("model", "")
    prompts = overrides.pop("prompts", ()) if candidate else ()
    jobs: list[Job] = []
    for number, entry in enumerate(suite["bags"], 1):
        where = f"{file}, bag {number}"
        values = check_section(entry, options, where)
        bag, golden = (_path(values[key], folder, f"{where}: `{key}`") for key in ("bag", "golden"))
        name = values["name"] or bag.stem[-60:].lstrip(".")
        stated = {key: values[key] for key in (*suite["defaults"], *entry)}
        settings = _anchored(stated, folder)
        # The default model, and what belongs to it, is for the other bags.
        if entry.get("config"):
            for key in {"model", "floor_model", "prompts"} - entry.keys():
                settings.pop(key, None)
        elif "model" in entry and "prompts" not in entry and not takes_prompts(settings["model"]):
            settings.pop("prompts", None)
        settings |= overrides
        if candidate and not (
            settings.get("config") or names_a_model(candidate) or has_its_models(bag)
        ):
            settings.setdefault("model", DEFAULT_MODEL if _is_default(golden) else candidate)
        try:
            jobs.append(make_job(name, bag, golden, settings, folder))
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        _check_last(jobs, where)
    jobs = _chosen(jobs, only)
    return with_candidate(jobs, candidate, prompts) if candidate else jobs


def _is_default(golden: Path) -> bool:
    """Of a bag that names no model: whether it has had the default, or else any `--model`."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        name = json.loads(current(golden, FILES[0]).read_bytes())["model"]["name"]
        return bool(name == DEFAULT_MODEL)
    return False


def _chosen(jobs: list[Job], only: tuple[str, ...]) -> list[Job]:
    """Those that `only` names, or else all."""
    names = [job.name for job in jobs]
    for name in (name for name in only if name not in names):
        raise UserError(f"The suite has no bag called `{name}`. {suggest(name, names)}")
    return [job for job in jobs if job.name in (only or names)]


def prepare_out(out: Path, jobs: list[Job], may_replace: bool) -> None:
    results = [out / JUNIT, out / INDEX]
    with writing_to(out):
        for job in jobs:
            results += [current(out / job.name, name) for name in job.results()]
        if not may_replace and any(path.exists() for path in results):
            raise UserError(
                f"{out} holds results already. Add `--overwrite` to run every bag again, or "
                "`--resume` to skip those that have finished."
            )
        for name in (JUNIT, INDEX):  # An interrupted run must not leave an old pass.
            (out / name).unlink(missing_ok=True)
        for folder in list(out.iterdir()):  # A killed suite may have had other bags.
            tidy(folder)


def _path(text: str, folder: Path, where: str) -> Path:
    try:
        if text.strip():
            return (folder / Path(text).expanduser()).resolve()
    except (OSError, ValueError, RuntimeError):
        pass
    raise UserError(f"{where} is {text!r}, which is not a path. Correct it.")


def _anchored(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A name with no folder and no file here is a shipped model's, or a system library's."""

    def anchor(name: str) -> str:
        if model := names_a_model(name):
            return f"{model}={anchor(name.partition('=')[2])}"
        is_path = "/" in name or os.path.isfile(folder / name)
        return str(folder / os.path.expanduser(name)) if is_path else name

    models = [key for key in ("model", "floor_model") if settings.get(key)]
    paths: dict[str, Any] = {key: anchor(settings[key]) for key in models}
    for key in filter(settings.get, ("calibration", "config", "labels")):
        paths[key] = str(folder / os.path.expanduser(settings[key]))
    if "plugins" in settings:
        paths["plugins"] = tuple(map(anchor, settings["plugins"]))
    return {**settings, **paths}


def _check_last(jobs: list[Job], where: str) -> None:
    *others, job = jobs
    if not re.fullmatch(r"[^./\x00-\x1f][^/\x00-\x1f]{0,59}", job.name) or job.name in (
        JUNIT,
        INDEX,
    ):
        raise UserError(
            f"{where}: the name {job.name!r} cannot be a folder's. "
            "Give a `name` of up to 60 characters, with no `/`, and no `.` first."
        )
    for number, other in enumerate(others, 1):
        if other.name.lower() == job.name.lower():
            raise UserError(f"{where} is called `{job.name}`, like bag {number}. Give it a `name`.")


@dataclass(frozen=True)
class Case:
    """One bag of a suite, for pytest."""

    _job: Job

    @property
    def name(self) -> str:
        return self._job.name

    def __str__(self) -> str:
        return self.name

    def check(self, out: str | PathLike[str]) -> None:
        """Replays into the folder `out`. Raises AssertionError, with the reasons, unless passed."""
        __tracebackhide__ = True
        verdict = run_order(Assignment(self._job, Path(out).absolute())).verdict
        if not verdict.passed:
            report = "" if verdict.status == "error" else f"\nSee {Path(out) / REPORT}"
            raise AssertionError(f"{self.name}: {verdict.text()}{report}")


def read_suite(path: str | PathLike[str]) -> list[Case]:
    return [Case(job) for job in read_jobs(Path(path), {})]
