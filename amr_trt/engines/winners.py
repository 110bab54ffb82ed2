"""What `amr-trt tune` chose, kept for the nodes. This loads no GPU library."""

import glob
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write, cache_folder
from amr_trt.engines.plans import PlanKey, file_stem
from amr_trt.engines.recipe import Recipe

FORMAT = 1
_WORDS = {"graph_sha256": "the model", "gpu": "the GPU", "tensorrt": "TensorRT"}


@dataclass(frozen=True)
class Subject:
    """What was tuned: a model, with the key of its plan before any tuning."""

    name: str
    input_size: str
    key: PlanKey

    def path(self, suffix: str = "json") -> Path:
        return cache_folder() / "tuned" / f"{file_stem(self.name)}.{self.key.digest()}.{suffix}"

    def facts(self) -> dict[str, Any]:
        return {"input_size": self.input_size, **asdict(self.key)}


@dataclass(frozen=True)
class Winner:
    """With no `changes`, the default won."""

    route: str
    changes: dict[str, Any]
    plan_sha256: str


def save_winner(subject: Subject, winner: Winner) -> None:
    content = {"format": FORMAT, "subject": subject.facts(), "winner": asdict(winner)}
    try:
        with atomic_write(subject.path()) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")
    except OSError as error:
        raise UserError(
            f"Cannot save {subject.path()} ({error.strerror}). Free space, and add `--continue`."
        ) from None


def find_winner(subject: Subject) -> tuple[Winner | None, str]:
    """The winner; or else, if there is one that no longer holds, why."""
    path, now = subject.path(), subject.facts()
    if os.path.exists(path):  # Unlike pathlib, it takes a folder that is closed to us for empty.
        if stored := _read(path):
            return (stored[1] if stored[1].changes else None), ""
        return None, f"{path} is damaged, or from another release"
    stale, stem = [], file_stem(subject.name)
    for other in map(Path, sorted(glob.glob(f"{glob.escape(str(path.parent))}/{stem}.*.json"))):
        stored = _read(other)
        if stored and stored[1].changes and stored[0].get("precision") == now["precision"]:
            stale.append((_changes(stored[0], now), other))
    if not stale:
        return None, ""
    changes, other = min(stale, key=lambda found: len(found[0]))
    return None, f"{' and '.join(changes)} since {other} was written"


def _changes(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changed = [key for key in now if then.get(key) != now[key]]
    return [
        f"{_WORDS.get(key, f'`{key}`')} changed"
        + ("" if key == "graph_sha256" else f" from {then.get(key) or '{}'} to {now[key] or '{}'}")
        for key in changed
        if key != "graph_sha256"
        or "input_size" not in changed  # The graph's hash follows its size.
    ]


def _read(path: Path) -> tuple[dict[str, Any], Winner] | None:
    try:
        content = json.loads(path.read_bytes())
        winner = Winner(**content["winner"])
        Recipe().changed(winner.changes)
        return (dict(content["subject"]), winner) if content["format"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
