"""The file that says which updates a robot has taken, so that a restart keeps them."""

import json
import logging
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write, migrated, sha256_of, state_folder, sync_folder
from amr_trt.core.options import read_small
from amr_trt.model.load import locate
from amr_trt.pipeline.config import ModelConfig, PipelineConfig

FORMAT = 1
_KEPT = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Update:
    """Manifests in the model folder. Their hashes are known once they have loaded."""

    model: str
    int8_model: str = ""
    sha256: str = ""
    int8_sha256: str = ""


Updates = tuple[Update, ...]  # Oldest first. With none, the configured model runs.


class _Record(NamedTuple):
    configured: str
    configured_sha256: str  # Of that file at the last change.
    updates: Updates


def file_of(settings: ModelConfig, updates: Updates, int8: bool = False) -> str:
    """As the user gave it. Releases of one model often share their name, and even their weights."""
    last = updates[-1] if updates else settings
    return last.int8_model if int8 else last.model


def default_path(node: str) -> Path:
    """A robot may run several pipelines."""
    return state_folder() / "state" / f"{node.strip('/').replace('/', '.')}.json"


class UpdateState:
    def __init__(self, config: PipelineConfig) -> None:
        self.path = Path(config.model_state or default_path("inference")).expanduser()
        self.problem = ""
        self._configured = {settings.name: settings.model for settings in config.models}
        self._models: dict[str, _Record] = {}
        if config.model_folder:
            self.path = migrated(self.path)
        if not (config.model_folder and os.path.lexists(self.path)):
            return
        try:
            self._models = _parsed(read_small(self.path))
        except (UserError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            self.problem = (
                f"{self.path} is unreadable, damaged or from a later release, so the configured "
                "models run. Update again, or delete it."
            )
            log.warning("%s", self.problem)

    def updates(self, settings: ModelConfig) -> Updates:
        """A change of `model` in the parameters is the later decision."""
        record = self._models.get(settings.name)
        return record.updates if record and record.configured == settings.model else ()

    def is_replaced(self, settings: ModelConfig) -> bool:
        """Whether the configured file is another than the one that the updates took over from."""
        then = self._models[settings.name].configured_sha256
        return bool(then) and _sha256(settings.model) not in ("", then)

    def forget_ended(self) -> None:
        """Else a return to the earlier `model` would bring its updates back. This is for once the
        new one runs, so that a typing mistake ends nothing."""
        ended = [
            name
            for name, record in self._models.items()
            if record.updates and self._configured.get(name, record.configured) != record.configured
        ]
        for name in ended:
            log.warning("`model` is now %s, which ends its updates.", self._configured[name])
        if ended:
            try:
                self._write({n: record for n, record in self._models.items() if n not in ended})
            except UserError as error:
                self.problem = f"The updates of the earlier `model` are still on record. {error}"
                log.warning("%s", self.problem)

    def save(self, settings: ModelConfig, updates: Updates) -> None:
        record = _Record(settings.model, _sha256(settings.model), updates[-_KEPT:])
        self._write({**self._models, settings.name: record})

    def _write(self, models: dict[str, _Record]) -> None:
        stored = {
            name: {**record._asdict(), "updates": list(map(asdict, record.updates))}
            for name, record in models.items()
        }
        try:
            with atomic_write(self.path) as file:
                file.write(json.dumps({"format": FORMAT, "models": stored}, indent=2).encode())
        except OSError as error:
            raise UserError(
                f"Cannot write {self.path} ({error.strerror}), so a restart would undo the change. "
                "Free space, or set `model_state` to a writable file."
            ) from None
        self._models, self.problem = models, ""
        sync_folder(self.path.parent)


def _sha256(model: str) -> str:
    with suppress(UserError, OSError):
        return sha256_of(locate(model))
    return ""


def _parsed(text: bytes) -> dict[str, _Record]:
    content = json.loads(text)
    models = {
        name: _Record(
            model["configured"],
            model.get("configured_sha256", ""),
            tuple(Update(**update) for update in model["updates"]),
        )
        for name, model in content["models"].items()
    }
    values = (v for record in models.values() for u in record.updates for v in vars(u).values())
    if content["format"] != FORMAT or not all(isinstance(value, str) for value in values):
        raise ValueError
    return models
