"""Where a suite's jobs run. Each has a new process, so that a crash or a GPU fault is its alone."""

import asyncio
import hashlib
import json
import math
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from amr_trt.core.child import run_child
from amr_trt.core.errors import UserError
from amr_trt.core.files import sha256_of
from amr_trt.core.output import current
from amr_trt.model.manifest import is_manifest, paths_beside
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.job import FINISHED, VERDICT, Folders, Job, replay_into
from amr_trt.replay.labels import label_files
from amr_trt.replay.scene.settings import floor_config
from amr_trt.replay.store import FILES, describe, describe_floor, write_json
from amr_trt.replay.verdict import Verdict

_CONNECT_S = 10
_WORKERS_S = 60


def fingerprint(job: Job, out: Path, run: Mapping[str, Any] | None = None) -> str:
    runs = run.get("parts", {"": run}) if run else {f: _described(p) for f, p in job.each.items()}
    # Bags and labelled pictures are too large to hash on every run.
    large = sorted(job.input.iterdir()) if job.input.is_dir() else [job.input]
    large += label_files(Path(job.labels)) if job.labels else []
    hashed = [file for folder, part in job.each.items() for file in _inputs(part, runs[folder])]
    hashed += [current(job.golden, name) for name in job.files(*FILES)] if job.golden else []
    keys = "amr_trt", "model", "settings", "hardware", "floor_model"
    parts = [
        repr(job),
        [[each.get(key) for key in keys] for each in runs.values()],
        [sha256_of(path) for path in hashed if path.is_file()],
        [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in large if p.is_file()],
        [(out / name).stat().st_size for name in job.results()],
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _inputs(job: Job, run: Mapping[str, Any]) -> list[Path]:
    """The small files that decide one part's results. A manifest holds labels too."""
    (settings,), scene = job.config.models, job.scene.config
    names = settings.model, *settings.plugins, scene.floor_model, scene.calibration
    family = run["model"]["family"].rpartition(":")[0]  # A file, where it is the user's own.
    files = [Path(name).expanduser() for name in (*names, family)]
    for model in (Path(name).expanduser() for name in (settings.model, scene.floor_model)):
        if model.is_file() and not is_manifest(model):
            files += paths_beside(model, sha256_of(model))
    return files


def _described(job: Job) -> dict[str, Any]:
    """This opens the pipelines: nothing else shows a new TensorRT or tuned route."""
    with SerialPipeline(job.config) as pipeline:
        run = describe(pipeline)
    if floor := floor_config(job.config, job.scene):
        with SerialPipeline(floor) as pipeline:
            run["floor_model"] = describe_floor(pipeline)
    return run


@dataclass(frozen=True)
class Assignment:
    job: Job
    out: Path
    resume: bool = False
    timeout_s: float = math.inf


class JobOutcome(NamedTuple):
    name: str
    verdict: Verdict
    skipped: bool = False


def check_apart(orders: Sequence[Assignment]) -> None:
    """No job may write where another reads or writes."""
    goldens = [order.job.golden for order in orders]
    for order in orders:
        if order.out.resolve() in goldens:
            raise UserError(f"{order.out} is a golden run. Give `--out` another folder.")
        if order.job.update and goldens.count(order.job.golden) > 1:
            raise UserError(
                f"Several bags share the golden run {order.job.golden}. "
                "Name the one to update it from, with `--only`."
            )


def run_order(
    order: Assignment, storing: Callable[[JobOutcome], AbstractContextManager[object]] = nullcontext
) -> JobOutcome:
    """The child only stages its results, so that a crash or a timeout changes nothing stored."""
    job = order.job
    try:
        with (
            Folders(job, order.out, overwrite=True) as folders,
            # A child that is killed cannot delete its unpacked copy of the bag.
            tempfile.TemporaryDirectory(prefix="amr_trt_", ignore_cleanup_errors=True) as scratch,
        ):
            staging, golden = folders.out.staging(), _golden_version(job)
            work = partial(_work, order, staging, scratch)
            run, verdict = run_child(job.name, work, order.timeout_s)
            outcome = JobOutcome(job.name, verdict, skipped=run is None)
            if run is not None:
                with storing(outcome):
                    folders.commit(verdict, partial(_note_finished, job, staging, run, golden))
    except UserError as error:
        return _error(order, str(error))
    return outcome


def run_locally(orders: Sequence[Assignment], jobs: int) -> Iterator[JobOutcome]:
    """As they finish. The threads only wait, and their children end with this process."""
    gate = threading.Lock()
    untold: dict[str, JobOutcome] = {}

    @contextmanager
    def storing(outcome: JobOutcome) -> Iterator[None]:
        with gate:
            yield
            untold[outcome.name] = outcome

    try:
        with ThreadPool(min(jobs, len(orders))) as threads:
            for outcome in threads.imap_unordered(partial(run_order, storing=storing), orders):
                untold.pop(outcome.name, None)
                yield outcome
    except KeyboardInterrupt:
        gate.acquire()  # For good, so that no golden run is replaced without a word.
        yield from untold.values()
        raise


def run_on_cluster(orders: Sequence[Assignment], address: str) -> Iterator[JobOutcome]:
    """As they finish. The workers must see the same files at the same paths."""
    try:
        from distributed import Client, as_completed
        from distributed.comm import get_address_host_port
    except ImportError:
        raise UserError("`--scheduler` needs Dask. Run: pip install 'amr_trt[dask]'") from None
    with ExitStack() as stack:
        try:
            get_address_host_port(address)  # A client with a bad one hangs as it closes.
            client = stack.enter_context(Client(address, timeout=_CONNECT_S, set_as_default=False))
            client.wait_for_workers(1, _WORKERS_S)
        except (OSError, ValueError, TimeoutError, asyncio.TimeoutError) as error:
            raise UserError(
                f"No Dask cluster with a worker answers at {address}: {error}. "
                "Check `--scheduler`, such as tcp://HOST:8786."
            ) from None
        futures = {client.submit(run_order, order, pure=False): order for order in orders}
        for future in as_completed(futures, loop=client.loop):
            try:
                yield future.result()
            except Exception as error:  # A lost worker, or one that lacks this package.
                yield _error(futures[future], f"Dask could not run it: {error!r}")


def _work(order: Assignment, staging: Path, scratch: str) -> tuple[dict[str, Any] | None, Verdict]:
    """No run, if the stored one still holds."""
    job, out = order.job, order.out
    tempfile.tempdir = scratch
    if order.resume:
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            if json.loads((out / FINISHED).read_bytes())["fingerprint"] == fingerprint(job, out):
                stored = json.loads((out / VERDICT).read_bytes())
                del stored["format_version"]
                return None, Verdict(**stored)
    return replay_into(staging, job, out)


def _note_finished(job: Job, staging: Path, run: dict[str, Any], golden: object) -> None:
    """Unless another run has updated the golden one since: the verdict is not about that."""
    note = {"fingerprint": fingerprint(job, staging, run)}
    if job.update or _golden_version(job) == golden:
        write_json(staging / FINISHED, note)


def _golden_version(job: Job) -> object:
    with suppress(OSError):
        if job.golden:
            status = (job.golden / "run.json").stat()
            return status.st_ino, status.st_mtime_ns
    return None


def _error(order: Assignment, reason: str) -> JobOutcome:
    return JobOutcome(order.job.name, Verdict("error", [reason]))
