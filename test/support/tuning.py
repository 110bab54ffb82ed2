"""Trials for the tuner's child processes, where there is no GPU."""

import os
import signal
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from amr_trt.core.child import run_child
from amr_trt.core.errors import UserError
from amr_trt.engines.plans import PlanKey
from amr_trt.engines.winners import Subject

SUBJECT = Subject("robot", "64x64", PlanKey("a" * 64, "fp32", 3, "tensorrt 10.3.0", "Orin"))


@dataclass(frozen=True)
class Scripted:
    """`script` says what each value of a knob does: a factor on the time, or a mishap."""

    folder: Path
    script: dict

    def describe(self):
        return SUBJECT, {"score": 0.25, "iou": 0.45}

    def measure(self, changes):
        name = " ".join(f"{key}={value}" for key, value in changes.items()) or "default"
        with (self.folder / "calls").open("a") as calls:
            print(name, file=calls)
        effects = self._effects(changes)
        if "crash" in effects:
            os.kill(os.getpid(), signal.SIGSEGV)
        if "refuse" in effects:
            raise UserError("No such DLA.")
        if "hang" in effects and not (self.folder / "mended").exists():
            run_child("a build", partial(_hang, self.folder))
        (plan := self.folder / f"{name}.plan").touch()
        found = [[[0, 0, 10, 10, 0.9, int("wrong" in effects)]]] * 30
        timed = self._timed(changes, luck=0.5 if "lucky" in effects else 1)
        return {"found": found, "plan": str(plan), "built": True, **timed}

    def race(self, routes):
        return [self._timed(changes) for changes in routes]

    def _effects(self, changes):
        return [effect for item in changes.items() for effect in self.script.get(item, [])]

    def _timed(self, changes, luck=1):
        ms = 10 * luck
        for effect in self._effects(changes):
            ms *= 1 if isinstance(effect, str) else effect
        return {"rounds_ms": [ms - 0.2, ms, ms + 0.2], "plan_sha256": str(changes)}


def _hang(folder):
    (folder / "hanging").touch()
    time.sleep(600)


def descendants(pid):
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        if fields := _fields(stat):
            parents[int(stat.parent.name)] = int(fields[1])
    found = [pid]
    for each in found:
        found += [child for child, parent in parents.items() if parent == each]
    return found[1:]


def alive(pid):
    return _fields(Path(f"/proc/{pid}/stat"))[:1] not in ([], ["Z"])


def _fields(stat):
    try:
        return stat.read_text().rpartition(")")[2].split()
    except OSError:
        return []
