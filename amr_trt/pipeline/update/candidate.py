"""A model whose files have passed every check: the configured one, or that of an update."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from amr_trt.core.errors import UserError
from amr_trt.model.description import Model
from amr_trt.model.trust import Trust
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.update.state import Update, Updates
from amr_trt.pipeline.variants import check_int8, registered_variant
from amr_trt.tasks.boxes.prompted import Perform, in_place

Load = Callable[[ModelConfig, Trust], Model]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    model: Model
    int8: Model | None
    updates: Updates  # It is the last of them.


@dataclass(frozen=True)
class Shelf:
    """Where candidates come from."""

    config: PipelineConfig
    load: Load
    takes_refused_models: bool = False
    perform: Perform = in_place

    def check(self) -> None:
        if self.config.model_folder and not os.path.isdir(self._folder):
            raise UserError(f"`model_folder` is {self._folder}, which is not a folder. Make it.")

    def take(self, settings: ModelConfig, updates: Updates = ()) -> Candidate:
        trust = self.config.trust
        if not updates:
            model, int8 = self._pair(settings, trust)
            return Candidate(model, int8 or self._registered(settings, model, trust), ())
        update, trust = updates[-1], replace(trust, folder=self._folder)
        path = self._path("model", update.model, trust)
        int8_path = update.int8_model and self._path("int8_model", update.int8_model, trust)
        model, int8 = self._pair(replace(settings, model=path, int8_model=int8_path), trust)
        hashes = model.manifest_sha256, int8.manifest_sha256 if int8 else ""
        if update.sha256 and (update.sha256, update.int8_sha256) != hashes:
            raise UserError(
                f"{update.model if update.sha256 != hashes[0] else update.int8_model} has changed "
                "since it was tried. Restore it, or update to it again."
            )
        name, int8_name = (p and os.path.relpath(p, self._folder) for p in (path, int8_path))
        return Candidate(model, int8, (*updates[:-1], Update(name, int8_name, *hashes)))

    def newest_first(
        self, settings: ModelConfig, updates: Updates, skipped: list[str]
    ) -> Iterator[Candidate]:
        """Those that load, down to the configured one. `skipped` gets why the others do not."""
        for end in range(len(updates), 0, -1):
            try:
                yield self.take(settings, updates[:end])
            except UserError as error:
                skipped.append(skipping(updates[end - 1], error))
        yield self.take(settings)

    @property
    def _folder(self) -> Path:
        return Path(self.config.model_folder).expanduser().absolute()

    def _path(self, key: str, name: str, trust: Trust) -> str:
        if not name or not name.isprintable():
            raise UserError(f"`{key}` is {name!r}. Name a manifest in {self._folder}.")
        path = Path(os.path.normpath(self._folder / name))
        trust.confine(path, f"`{key}`, {name},")
        return str(path)

    def _prompted(self, settings: ModelConfig, trust: Trust) -> Model:
        """An update may bring a model that was trained on what the prompts found."""
        model = self.load(replace(settings, prompts=()), trust)
        if trust.folder and not model.takes_prompts:
            return model
        return model.prompted(settings.prompts, self.perform)

    def _pair(self, settings: ModelConfig, trust: Trust) -> tuple[Model, Model | None]:
        model = self._prompted(settings, trust)
        if model.accuracy.get("passed") is False:
            refused = f"{settings.model} failed its accuracy gate (`accuracy.passed`)."
            if not self.takes_refused_models:
                raise UserError(f"{refused} Quantize it again, or run the original model.")
            log.warning("%s The nodes will refuse it.", refused)
        return model, self._int8(settings, model, trust) if settings.int8_model else None

    def _registered(self, settings: ModelConfig, model: Model, trust: Trust) -> Model | None:
        """Only a robot swaps. No setting names this one, so a fault in it stops nothing."""
        if self.takes_refused_models or not os.path.isfile(path := registered_variant(model)):
            return None
        try:
            return self._int8(replace(settings, int8_model=str(path)), model, trust)
        except UserError as error:
            log.warning(
                "The INT8 variant that is registered in %s is not used. %s", path.parent, error
            )
            return None

    def _int8(self, settings: ModelConfig, model: Model, trust: Trust) -> Model:
        key = f"`{settings.name}.int8_model`" if settings.name else "`int8_model`"
        try:
            int8 = self._prompted(replace(settings, model=settings.int8_model), trust)
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
        check_int8(key, settings, int8, model)
        return int8


def skipping(update: Update, error: Exception) -> str:
    text = f"The update to {update.model} does not load, so an earlier model runs: {error}"
    log.warning("%s", text)
    return text
