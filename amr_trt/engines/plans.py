"""The cache of built plans. A file is one line of JSON, and then the plan.

The verdict of a plan's check against a known answer is in a file beside it.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

from filelock import BaseFileLock, FileLock, Timeout

from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write, cache_folder
from amr_trt.engines.recipe import Recipe

FORMAT = 1
_RECHECK_S = 0.25

# Asked several times a second during a build, or the wait for one. Raising ends either.
IsHot = Callable[[], bool]
# Surrounds every build, and may delay or refuse it. It gives what pauses the build.
BuildGuard = Callable[[], AbstractContextManager[IsHot]]

log = logging.getLogger(__name__)


class BuildRefused(UserError):
    pass


def unguarded() -> AbstractContextManager[IsHot]:
    """The guard that lets every build run."""
    return nullcontext(bool)


def never_build() -> NoReturn:
    """The guard that refuses every build."""
    raise BuildRefused(
        f"but `never_build` is set. Run `amr-trt build --config` on a board like this one, and "
        f"copy what its `--out` holds into {cache_folder()}."
    )


@dataclass(frozen=True)
class PlanKey:
    """All that a plan depends on."""

    graph_sha256: str
    precision: str
    optimization_level: int
    tensorrt: str
    gpu: str
    settings: str = ""  # Those of the builder that are not default.

    def facts(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "settings" or value}

    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.facts()).encode()).hexdigest()[:16]


class CachedPlan:
    def __init__(
        self,
        name: str,
        key: PlanKey,
        build: Callable[[IsHot], bytes],
        recipe: Recipe | None = None,
        guard: BuildGuard = unguarded,
    ) -> None:
        self.name, self.key, self._build, self.recipe = name, key, build, recipe or Recipe()
        self._stem = file_stem(name)
        self.path = cache_folder() / "engines" / f"{self._stem}.{key.digest()}.plan"
        self._guard = guard
        self.route = ""  # The tuned route that it was built by.
        self.winner: Path | None = None  # The file that chose that route.
        self.warning = ""  # Why it stands in for another plan, or has not been checked.
        self.rejected: list[CachedPlan] = []  # Those that were tried first, and failed their check.
        self.not_saved = ""  # Why the plan that `get` gave is not in the cache.

    def get(self, refused: tuple[bytes, str] | None = None) -> bytes:
        """`refused` is an earlier answer that TensorRT would not load, and its reason."""
        plan, reason = self._read(refused)
        if plan:
            return plan
        try:
            guard = self._guard()
        except BuildRefused as error:
            raise BuildRefused(f"{self.name} needs a build, because {reason}, {error}") from None
        with guard as is_hot, self._locked(is_hot):
            plan, reason = self._read(refused)  # Another process may have built it meanwhile.
            if plan:
                return plan
            log.info(
                "Building %s in %s, because %s. This takes minutes, once.",
                *(self.name, self.key.precision, reason),
            )
            plan = self._build(is_hot)
            self._save(plan)
            return plan

    def stored_sha256(self) -> str:
        """Empty unless a whole plan is in the cache."""
        plan, _ = self._read(None)
        return hashlib.sha256(plan).hexdigest() if plan else ""

    @property
    def files(self) -> list[Path]:
        """What another board needs to make the same choice, with no build and no check."""
        own = filter(None, (self.path, self._verdict_path, self.winner))
        return [*filter(os.path.isfile, own), *(f for plan in self.rejected for f in plan.files)]

    def stored_mismatch(self) -> str | None:
        """How the stored plan failed its check. Empty if it passed, and None if it had none."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            verdict = json.loads(self._verdict_path.read_bytes())
            if verdict["format"] == FORMAT and verdict["plan_sha256"] == self._named_sha256():
                return str(verdict["mismatch"])
        return None

    def store_mismatch(self, mismatch: str) -> None:
        """Where this cannot be saved, the next start checks the plan again."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            verdict = {"format": FORMAT, "plan_sha256": self._named_sha256(), "mismatch": mismatch}
            with atomic_write(self._verdict_path) as file:
                file.write(json.dumps({**verdict, "passed": not mismatch}).encode() + b"\n")

    @property
    def _verdict_path(self) -> Path:
        return self.path.with_suffix(".check.json")

    def _named_sha256(self) -> str:
        """The hash in the header, which `get` holds the plan to."""
        if self.not_saved:
            raise FileNotFoundError("the plan in use is not the stored one")
        with self.path.open("rb") as file:
            return str(json.loads(file.readline(2**20))["sha256"])

    def _read(self, refused: tuple[bytes, str] | None) -> tuple[bytes, str]:
        """The plan, or else why there is none."""
        try:
            with self.path.open("rb") as file:  # To split it in memory would hold the GIL.
                header = file.readline(2**20).removesuffix(b"\n")
                plan = file.read(os.fstat(file.fileno()).st_size)
        except (FileNotFoundError, NotADirectoryError):
            return b"", self._why_missing()
        except OSError as error:
            return b"", f"{self.path} cannot be read ({error.strerror})"
        if header != self._header(plan):
            return b"", f"{self.path} is damaged"
        if refused and plan == refused[0]:
            return b"", f"TensorRT refuses {self.path} ({refused[1]})"
        return plan, ""

    def _header(self, plan: bytes) -> bytes:
        digest = hashlib.sha256(plan).hexdigest()
        return json.dumps({"format": FORMAT, **self.key.facts(), "sha256": digest}).encode()

    def _why_missing(self) -> str:
        differences = []
        for other in self.path.parent.glob(f"{self._stem}.*.plan"):
            with suppress(OSError, ValueError, KeyError, TypeError), other.open("rb") as file:
                header = {"settings": "", **json.loads(file.readline(2**16))}
                changed = [(k, v) for k, v in asdict(self.key).items() if header[k] != v]
                differences.append(
                    [f"{k} {_shown(header[k])}, not {_shown(v)}" for k, v in changed]
                )
        if not differences:
            return "the cache has no plan for it"
        nearest = min(differences, key=len)
        return f"the cached plan is for {' and '.join(nearest)}"

    @contextmanager
    def _locked(self, is_hot: IsHot) -> Iterator[None]:
        lock = FileLock(self.path.with_suffix(".lock"))
        # Where no lock can be made, no plan can be saved either, and `_save` says so.
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not _acquired(lock, 0):
                log.info("Another process is building %s. Waiting for it.", self.name)
                while not _acquired(lock, _RECHECK_S):
                    is_hot()
        try:
            yield
        finally:
            lock.release()

    def _save(self, plan: bytes) -> None:
        try:
            with atomic_write(self.path) as file:
                file.write(self._header(plan) + b"\n")
                file.write(plan)
        except OSError as error:
            self.not_saved = (
                f"Cannot save the plan in {self.path.parent} ({error.strerror}), so every start "
                "builds it again. Free space there, or set AMR_TRT_CACHE to a writable folder."
            )


def describe_tuning(plans: Iterable[CachedPlan | None]) -> dict[str, dict[str, str]]:
    """By model. Empty if none has a tuned route."""
    if not (tuned := [plan for plan in plans if plan and plan.route]):
        return {}
    return {
        "tuned": {plan.name: plan.route for plan in tuned},
        "tuned_precision": {plan.name: plan.key.precision for plan in tuned},
    }


def file_stem(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:80]


def _shown(value: object) -> object:
    return "as by default" if value == "" else value


def _acquired(lock: BaseFileLock, timeout_s: float) -> bool:
    try:
        lock.acquire(timeout=timeout_s)
    except Timeout:
        return False
    return True
