"""Cameras and models put together, from allocation to release."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from amr_trt.backends.protocol import Backend, RunnerRequest
from amr_trt.core.backend import Stages
from amr_trt.core.child import ChildTimedOut, run_child
from amr_trt.core.errors import UserError, suggest
from amr_trt.core.process import check_realtime, pin_process, raise_thread
from amr_trt.core.results import Selection
from amr_trt.core.sensor import CameraConfig, Sensor
from amr_trt.core.task import PeopleFinder
from amr_trt.engines.plans import BuildGuard, describe_tuning, never_build
from amr_trt.model.description import Choices, Model
from amr_trt.model.trust import Trust
from amr_trt.pipeline.backends import load_for, open_backend
from amr_trt.pipeline.buffers import BufferPool
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.routes import Lane, Route, Variant
from amr_trt.pipeline.scheduler import Listener, Scheduler
from amr_trt.pipeline.startup import Startup
from amr_trt.pipeline.update.candidate import Candidate, Load, Shelf, skipping
from amr_trt.pipeline.update.state import UpdateState, file_of
from amr_trt.pipeline.variants import INT8, MOST_COST, relative_cost, warm_up

log = logging.getLogger(__name__)


class Pipeline(ExitStack):
    """Ready and warm once made. Frames go in through `scheduler`, after its `accept`."""

    takes_refused_models = True  # To measure one is fine; to drive on it is not.

    def __init__(
        self,
        config: PipelineConfig,
        listener: Listener,
        stages: Stages | None = None,
        startup: Startup | None = None,
    ) -> None:
        super().__init__()
        self.config, self._stages, self._startup = config, stages or {}, startup or Startup()
        # Held from reading a lane's model to setting its selection.
        self.selecting = threading.Lock()
        try:
            self._open(listener)
        except BaseException:
            self.close()
            raise

    @property
    def notes(self) -> list[str]:
        """Why a model or a variant that was asked for is not there."""
        notes = (note for lane in self.lanes.values() for note in lane.notes)
        return list(filter(None, [self.state.problem, *notes]))

    @property
    def topics_fill_buffers(self) -> bool:
        """Whether whoever offers a topic's frames takes them straight into the pool's buffers."""
        return False

    def describe(self) -> dict[str, Any]:
        plans = (variant.plan for lane in self.lanes.values() for variant in lane.variants.values())
        return self.backend.describe() | describe_tuning(plans)

    def precision(self, lane: Lane) -> str:
        """What runs, which tuning, a failed check or the CPU makes other than what was asked."""
        plan = lane.variant.plan
        floats = plan.key.precision if plan else lane.config.precision
        return "int8+" * lane.model.quantized + (
            "fp32" if self.backend.name == "cpu" else str(floats)
        )

    def select(
        self, wanted: Mapping[str, Mapping[str, Any]], approve: Callable[[Choices], None]
    ) -> None:
        """Each model's `SELECTION_OPTIONS`, from its next frame. All apply, or none.

        `approve` raises `UserError` if the models may not become these, taken together.
        """
        with self.selecting:
            changes, choices = [], {}
            for name, lane in self.lanes.items():
                settings = replace(lane.config, **wanted[name])
                models = {variant: variant.model for variant in lane.variants.values()}
                if settings.prompts != lane.config.prompts:
                    models = {v: self._prompted(v.model, settings.prompts) for v in models}
                selection = _selection(model := models[lane.configured], settings)
                choices[name] = model, selection
                changes.append((lane, settings, models, selection))
            approve(choices)
            for lane, settings, models, selection in changes:
                lane.config = replace(lane.config, prompts=settings.prompts, score=settings.score)
                self.scheduler.select(lane, models, selection)

    def _prompted(self, model: Model, prompts: Sequence[str]) -> Model:
        """In a child, since to read a tokenizer holds the GIL for longer than a frame."""
        if model.takes_prompts and "postprocess" in self._stages:
            raise UserError("`prompts` cannot change under your own `postprocess` stage. Restart.")
        limit_s = 0.8 * self.config.hang_timeout_s  # Our caller may be the nodes' executor.
        try:
            return model.prompted(prompts, lambda call: run_child("new prompts", call, limit_s))
        except ChildTimedOut:
            raise UserError(
                f"To read the new `prompts` took over {limit_s:g} s. Add a few at a time, or raise "
                "`hang_timeout_s`."
            ) from None

    def find_people(self, search: PeopleFinder) -> None:
        """Before the first frame. A user's own stage is given no `score` that could be lowered."""
        if "postprocess" not in self._stages:
            self.scheduler.find_people(search)

    def open_variant(self, model: Model, settings: ModelConfig, startup: Startup) -> Variant:
        """An INT8 one is called so, and any other after the precision that it runs in."""
        with startup.on_gpu(settings.name, f"Loading {model.name}."):
            runner, stopwatch, plan = self.backend.open(self._request(model, settings, startup))
        name = INT8 if model.quantized else plan.key.precision if plan else settings.precision
        return Variant(name, model, runner, stopwatch, list(runner.slots), plan)

    def open_int8(
        self,
        model: Model,
        original: Variant,
        lane: Lane,
        selection: Selection,
        notes: list[str],
        startup: Startup,
    ) -> Variant | None:
        """Or else adds to `notes` why not. The `original` must be idle."""
        settings, may_build = lane.config, not (self.config.never_build or startup.is_hot())
        if not may_build and self.backend.must_build(self._request(model, settings, startup)):
            cause = "`never_build` is set" if self.config.never_build else "the board is hot"
            why = f"it has no engine yet, and {cause}. Run `amr-trt build` for it."
        else:
            with ExitStack() as stack:
                variant = replace(self.open_variant(model, settings, startup), name=INT8)
                stack.callback(variant.runner.close)
                with startup.on_gpu(settings.name, f"Timing {model.name}."):
                    warm_up(variant, selection, self.scheduler.pool)
                    cost = relative_cost(variant.stopwatch, original.stopwatch)
                took = f"takes {cost:.2f} of {original.model.name}'s time"
                if cost <= MOST_COST or not settings.require_cheaper:
                    log.info("%s is ready for the watchdog, and %s.", model.name, took)
                    stack.pop_all()
                    return variant
            why = f"it {took}, which saves nothing. "
            why += "Remove `int8_model`, or the registered variant."
        notes.append(f"{model.name} is not used, because {why}")
        log.warning("%s", notes[-1])
        return None

    @staticmethod
    def without_int8(model: Model) -> str:
        return (
            f"The update to {model.name} named no `int8_model`, and the configured one belongs to "
            "another model, so the watchdog has none to swap in."
        )

    def _open(self, listener: Listener) -> None:
        config, lock, startup = self.config, threading.Lock(), self._startup
        # Every cheap check comes before the first build, which takes minutes.
        feeds = _feeds(config)
        check_realtime(config.realtime_priority)
        pin_process(config.cpu_affinity)
        shelf = Shelf(config, _load_once(config), self.takes_refused_models)
        shelf.check()
        self.state = UpdateState(config)
        choices: list[tuple[ModelConfig, Iterator[Candidate], list[str]]] = []
        kinds: dict[str, type[Sensor]] = {}
        for settings in config.models:
            notes: list[str] = []
            candidates = shelf.newest_first(settings, self.state.updates(settings), notes)
            if not (first := next(candidates)).updates:
                _selection(first.model, settings)
            choices.append((settings, chain([first], candidates), notes))
            kinds[settings.name] = first.model.input.sensor

        self.backend = open_backend(config)
        self.callback(self.backend.close)
        routes = _routes(config, feeds, kinds, self.backend)
        self.lanes: dict[str, Lane] = {}
        int8: dict[Lane, Model] = {}
        for settings, candidates, notes in choices:
            chosen, selection, variant = self._open_first(candidates, settings, notes)
            variants, wake = {variant.name: variant}, threading.Condition(lock)
            self.lanes[settings.name] = lane = Lane(
                settings,
                variants,
                variant,
                selection,
                routes[settings.name],
                wake,
                chosen.updates,
                notes,
            )
            self.callback(_close_variants, lane)
            if chosen.updates:
                self._announce_update(lane)
            if chosen.int8:
                int8[lane] = chosen.int8
            elif settings.int8_model:
                notes.append(self.without_int8(chosen.model))

        lanes = list(self.lanes.values())
        # A camera that fills buffers holds one for that, one that waits, and two samples.
        held = 4 * sum(self.topics_fill_buffers or bool(c.source) for c in config.cameras)
        # A variant may have one more frame in flight, and so may an update, after its trial's.
        spare = len(int8) + 2 * bool(config.model_folder)
        ready = held + sum(lane.runner.depth for lane in lanes) + spare
        pool = BufferPool(self.backend.allocate, ready)
        self.scheduler = Scheduler(lanes, lock, pool, listener, bool(self._stages))
        for lane in lanes:
            with startup.on_gpu(lane.config.name, f"Warming up {lane.model.name}."):
                warm_up(lane.variant, lane.selection, pool)
        for lane, model in int8.items():
            if added := self.open_int8(
                model, lane.variant, lane, lane.selection, lane.notes, startup
            ):
                lane.variants[INT8] = added
        for lane in lanes:
            thread = threading.Thread(target=self._serve, args=(lane,), name="lane", daemon=True)
            thread.start()
            self.callback(thread.join)
            self.callback(self.scheduler.close)
        self.state.forget_ended()
        log.info(
            "Running %s on %s.", ", ".join(lane.model.name for lane in lanes), self._hardware()
        )

    def _announce_update(self, lane: Lane) -> None:
        settings, update = lane.config, file_of(lane.config, lane.updates)
        log.info(
            "The update to %s stands in for %s, as %s says.",
            update,
            settings.model,
            self.state.path,
        )
        if self.state.is_replaced(settings):
            lane.notes.append(
                f"{settings.model} has changed, and the update to {update} still runs in its "
                "place. Roll back to run it, or update again to keep the update."
            )
            log.warning("%s", lane.notes[-1])

    def _open_first(
        self, candidates: Iterator[Candidate], settings: ModelConfig, notes: list[str]
    ) -> tuple[Candidate, Selection, Variant]:
        """An update that no longer opens must not keep a robot from starting."""
        while True:
            candidate = next(candidates)
            try:
                selection = _selection(candidate.model, settings)
                return (
                    candidate,
                    selection,
                    self.open_variant(candidate.model, settings, self._startup),
                )
            except UserError as error:
                if not candidate.updates:
                    raise
                notes.append(skipping(candidate.updates[-1], error))

    def _request(self, model: Model, settings: ModelConfig, startup: Startup) -> RunnerRequest:
        urgency = sorted({each.priority for each in self.config.models}).index(settings.priority)
        stages = dict(self._stages)
        task = model.task  # A user's postprocess stage can give only boxes.
        if not task.has_boxes or task.has_instances or task.keypoint_names:
            stages.pop("postprocess", None)
        guard: BuildGuard = partial(startup.building, settings.name, model.name)
        guard = never_build if self.config.never_build else guard
        waiting = partial(startup.on_cpu, settings.name, f"Checking {model.name}'s new engine.")
        return RunnerRequest(model, settings.precision, settings, urgency, stages, guard, waiting)

    def _serve(self, lane: Lane) -> None:
        raise_thread(self.config.realtime_priority)
        self.scheduler.serve(lane)

    def _hardware(self) -> str:
        return "{device}, with {runtime}".format(**self.describe())


def _load_once(config: PipelineConfig) -> Load:
    """Several models may name one file, and to read a large one takes seconds."""
    loaded: dict[tuple[str, Trust], Model] = {}

    def load(settings: ModelConfig, trust: Trust) -> Model:
        if (key := (settings.model, trust)) not in loaded:
            loaded[key] = load_for(config, settings, trust)
        return loaded[key]

    return load


def _close_variants(lane: Lane) -> None:
    with ExitStack() as stack:
        for variant in lane.variants.values():
            stack.callback(variant.runner.close)


def _selection(model: Model, settings: ModelConfig) -> Selection:
    return model.select(settings.score, settings.iou, settings.classes, settings.class_scores)


def _feeds(config: PipelineConfig) -> dict[CameraConfig, list[ModelConfig]]:
    """The models that each camera feeds."""
    models = {model.name: model for model in config.models}
    feeds = {}
    for camera in config.cameras:
        for name in (name for name in camera.models if name not in models):
            key = ".".join(filter(None, (camera.name, "models")))
            raise UserError(
                f"`{key}` names `{name}`, which is not in the inference node's `models`. "
                + (suggest(name, models) if "" not in models else "Add it there.")
            )
        feeds[camera] = [models[name] for name in dict.fromkeys(camera.models or models)]
    fed = {model.name for each in feeds.values() for model in each}
    for name in (name for name in models if name not in fed):
        raise UserError(f"No camera feeds the model `{name}`. Add it to a camera's `models`.")
    return feeds


def _routes(
    config: PipelineConfig,
    feeds: Mapping[CameraConfig, Sequence[ModelConfig]],
    kinds: Mapping[str, type[Sensor]],
    backend: Backend,
) -> dict[str, list[Route]]:
    """By model. A camera is the kind of sensor that its models read."""
    routes: dict[str, list[Route]] = {model.name: [] for model in config.models}
    for camera, models in feeds.items():
        jpeg_decoder = None if config.jpeg_decoder == "cpu" else backend.jpeg_decoder()
        sensor = kinds[models[0].name](camera, jpeg_decoder)
        for model in models:
            if kinds[model.name].message_types != sensor.message_types:
                raise UserError(
                    f"The models `{models[0].name}` and `{model.name}` read different kinds of "
                    "sensor, and one source feeds both. Give each source its own `models`."
                )
            routes[model.name].append(Route.between(sensor, model))
    return routes


def why_no_people(search: PeopleFinder, pipelines: Sequence[Pipeline], camera: str = "") -> str:
    """Empty if any model's results have their `people`. With a `camera`, only its models count."""
    causes, own = [], "a `postprocess` stage of your own chooses its boxes. Do without that stage."
    for pipeline in pipelines:
        for lane in pipeline.lanes.values():
            if any(camera in ("", route.camera.name) for route in lane.routes):
                why = search.hindrance(lane.model.task, lane.selection)
                if not (why := why or own * ("postprocess" in pipeline._stages)):
                    return ""
                causes.append(f"`mask_people` cannot find people with {lane.model.name}: {why}")
    return " ".join(causes)
