"""All that a configuration can run, built ahead into a cache that identical boards can use."""

import filecmp
import os
import shutil
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from amr_trt.backends.protocol import Backend, RunnerRequest
from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write, cache_folder
from amr_trt.core.output import OutFolder, writing_to
from amr_trt.engines.plans import CachedPlan, describe_tuning
from amr_trt.model.description import Model
from amr_trt.model.trust import Trust
from amr_trt.pipeline.backends import load_for, open_backend, open_gpu
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.update.candidate import Candidate, Shelf
from amr_trt.pipeline.update.state import Update

Files = dict[Path, Path]  # By their place in a cache.


def build_all(
    config: PipelineConfig, also: Sequence[str], out: Path | None, overwrite: bool = False
) -> dict[str, Any]:
    with OutFolder(out, (), overwrite) if out else nullcontext() as folder:
        built, files = _build_into_cache(config, also)
        if folder:
            _store(files, folder)
        else:
            for place, source in files.items():
                _copy(source, cache_folder() / place)
    where = str((out or cache_folder()).absolute())
    return {**built, "folder": where, "files": sorted(map(str, files))}


def _build_into_cache(config: PipelineConfig, also: Sequence[str]) -> tuple[dict[str, Any], Files]:
    """A rung can only choose a model's INT8 variant, so those cover every rung.

    Any of the models may be updated to one of `also`, so each is built with each one's settings.
    """
    shelf, wanted = Shelf(config, partial(load_for, config)), []
    # Every cheap check comes before the first build.
    for settings in config.models:
        for candidate in (shelf.take(settings), *(_coming(shelf, settings, n) for n in also)):
            wanted += [(model, settings) for model in (candidate.model, candidate.int8) if model]
    files: Files = {}
    plans = []
    # `auto` on a laptop would give a folder with no engine in it.
    backend: Backend = open_backend(config) if config.backend == "cpu" else open_gpu(config)
    with closing(backend):
        for model, settings in wanted:
            plans.append(plan := _build(backend, model, settings))
            files |= {**model.downloads, **_files(plan)}
        facts = backend.describe() | describe_tuning(plans)
    models = list(dict.fromkeys(model.name for model, _ in wanted))
    return {**facts, "models": models}, files


def _coming(shelf: Shelf, settings: ModelConfig, name: str) -> Candidate:
    """One in the model folder is named and checked as its update will be."""
    if folder := shelf.config.model_folder:
        inside = Path(folder).expanduser().absolute()
        for path in (inside / name, Path(name).absolute()):
            if os.path.isfile(path) and Trust(folder=inside).holds(path):
                return shelf.take(settings, (Update(str(path)),))
    return shelf.take(replace(settings, model=name, int8_model=""))


def _build(backend: Backend, model: Model, settings: ModelConfig) -> CachedPlan | None:
    """It is opened as the nodes would, and freed before the next."""
    runner, _, plan = backend.open(RunnerRequest(model, settings.precision, settings))
    runner.close()
    if plan is None or model.engine_path:
        return None
    if plan.not_saved:
        raise UserError(plan.not_saved)
    return plan


def _files(plan: CachedPlan | None) -> Files:
    return {path.relative_to(cache_folder()): path for path in (plan.files if plan else ())}


def _store(files: Files, folder: OutFolder) -> None:
    """A file that is there already, byte for byte, needs no `--overwrite`."""
    with writing_to(folder.path):
        for place, source in files.items():
            if not ((there := folder.path / place).is_file() and filecmp.cmp(source, there, False)):
                folder.copy(source, place)
    folder.commit()


def _copy(source: Path, target: Path) -> None:
    try:
        if not (target.exists() and target.samefile(source)):
            with source.open("rb") as original, atomic_write(target) as copy:
                shutil.copyfileobj(original, copy)
    except OSError as error:
        raise UserError(
            f"Cannot copy {source} to {target}: {error.strerror}. Free space there."
        ) from None
