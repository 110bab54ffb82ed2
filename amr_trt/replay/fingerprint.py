"""All that a finished job's verdict rests on. While that stays the same, a rerun may skip it."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amr_trt.frames.files import sha256_of
from amr_trt.frames.output import current
from amr_trt.model.beside import paths_beside
from amr_trt.model.manifest import is_manifest
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.job import REPORTS, Job
from amr_trt.replay.scene.floor import describe_floor, floor_config
from amr_trt.replay.store import FILES, describe


def fingerprint(job: Job, out: Path, run: Mapping[str, Any] | None = None) -> str:
    run = run or _described(job)
    (settings,) = job.config.models
    recording = sorted(job.input.iterdir()) if job.input.is_dir() else [job.input]
    results = [out / name for name in (*FILES, *REPORTS, *job.extras())]
    # A manifest holds labels too. Bags are too large to hash on every run.
    scene = job.scene.config
    files = settings.model, *settings.plugins, scene.floor_model, scene.calibration
    family = run["model"]["family"].rpartition(":")[0]  # A file, where it is the user's own.
    hashed = [Path(name).expanduser() for name in (*files, family)]
    for model in (Path(name).expanduser() for name in (settings.model, scene.floor_model)):
        if model.is_file() and not is_manifest(model):
            hashed += paths_beside(model, sha256_of(model))
    hashed += [current(job.golden, name) for name in FILES] if job.golden else []
    parts = [
        repr(job),
        [run[key] for key in ("amr_trt", "model", "settings", "hardware")],
        [sha256_of(path) for path in hashed if path.is_file()],
        [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in recording if p.is_file()],
        [path.stat().st_size for path in results],
        run.get("floor_model"),
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _described(job: Job) -> dict[str, Any]:
    """This opens the pipelines: nothing else shows a new TensorRT or tuned route."""
    with SerialPipeline(job.config) as pipeline:
        run = describe(pipeline)
    if floor := floor_config(job.config, job.scene.config.floor_model):
        with SerialPipeline(floor) as pipeline:
            run["floor_model"] = describe_floor(pipeline)
    return run
