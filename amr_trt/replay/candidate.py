"""Which of the jobs' models a `--model` stands in for: those of its own task."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from amr_trt.core.child import run_child
from amr_trt.core.errors import UserError
from amr_trt.model.load import takes_prompts
from amr_trt.pipeline.backends import load_for
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.replay.job import Job

_FLOOR = "floor_model"  # What that setting's model is called, where no config names the models.

log = logging.getLogger(__name__)


def names_a_model(candidate: str) -> str:
    """The NAME of `NAME=FILE`, which is one of a config's `models`; or else empty."""
    match = re.fullmatch(r"([A-Za-z]\w*)=.+", candidate, re.A)
    return match[1] if match and not os.path.exists(candidate) else ""


def with_candidate(jobs: Sequence[Job], candidate: str, prompts: tuple[str, ...] = ()) -> list[Job]:
    """A run that would not try the candidate at all is refused, as it would pass."""
    name = names_a_model(candidate)
    file, task_of = candidate.removeprefix(f"{name}=" if name else ""), cache(_task_in_child)
    chosen = [
        {name} & _models(job).keys() if name else _of_its_task(job, file, task_of) for job in jobs
    ]
    if not name and not any(chosen):  # Masks or poses come with boxes, and so can replace them.
        chosen = [_of_its_task(job, file, partial(_as_detector, task_of)) for job in jobs]
    if not any(chosen):
        lack = f"is called `{name}`" if name else f"gives the same kind of result as {file}"
        raise UserError(f"No model here {lack}, so `--model` would not be tried. Give another.")
    changed = []
    for job, keys in zip(jobs, chosen, strict=True):
        if not keys:
            log.info("%s keeps its own model, since `--model` has another task or name.", job.name)
        parts = tuple(_replaced(part, keys, file, prompts) for part in job.parts)
        changed.append(replace(_replaced(job, keys, file, prompts), parts=parts))
    return changed


def _models(job: Job) -> dict[str, str]:
    """Each one's file, by its name."""
    files = {p.config.models[0].name: p.config.models[0].model for p in job.each.values()}
    if not job.scene.models and job.scene.config.floor_model:
        files[_FLOOR] = job.scene.config.floor_model
    return files


def _of_its_task(job: Job, file: str, task_of: Callable[[PipelineConfig], object]) -> set[str]:
    def task(model: str) -> object:
        settings = replace(job.config.models[0], name="", model=model, prompts=())
        return task_of(replace(job.config, cameras=(), models=(settings,)))

    models = _models(job)
    if [*models.values()] == [file]:
        return {*models}
    if isinstance(wanted := task(file), UserError):
        raise wanted
    tasks = {name: task(model) for name, model in models.items()}
    keys = {name for name in models if tasks[name] == wanted}
    # The file that the candidate replaces need not be there any more.
    keys = keys or {name for name in models if isinstance(tasks[name], UserError)}
    if len(keys) > 1 and job.scene.models:
        first, second, *_ = sorted(keys)
        raise UserError(
            f"In {job.name}, `--model` could stand in for `{first}` or `{second}`. "
            f"Say which, as in `--model {first}={file}`."
        )
    return keys


def _replaced(job: Job, keys: set[str], file: str, prompts: tuple[str, ...]) -> Job:
    (model,) = job.config.models
    if model.name in keys:
        model = replace(model, model=file, prompts=prompts or model.prompts * takes_prompts(file))
        job = replace(job, config=replace(job.config, models=(model,)))
    if _FLOOR in keys and not job.scene.models:
        config = replace(job.scene.config, floor_model=file)
        job = replace(job, scene=replace(job.scene, config=config))
    return job


def _as_detector(task_of: Callable[[PipelineConfig], object], config: PipelineConfig) -> object:
    task = task_of(config)
    return {"detections"} if isinstance(task, set) and "detections" in task else task


def _task_in_child(config: PipelineConfig) -> object:
    """Or the error. A model may bring code of its own, whose crash must not end a suite."""
    try:
        return run_child(f"reading {config.models[0].model}", partial(_task, config))
    except UserError as error:
        return error


def _task(config: PipelineConfig) -> object:
    """Two models have the same task if they give the same topics, whatever their masks' names."""
    task = load_for(config, config.models[0]).task
    return {topic.name.rpartition("/")[2] for topic in task.topics}
