"""Cameras and models put together, from allocation to release."""

import logging
import threading
from contextlib import ExitStack
from typing import Any

import numpy as np

from amr_trt.frames.backend import Stages
from amr_trt.frames.errors import FrameError, UserError, suggest
from amr_trt.frames.frame import Frame, Image
from amr_trt.frames.geometry import place
from amr_trt.pipeline.backends import load_for, open_backend
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.pipeline.parcels import BufferPool, Parcel, Shape
from amr_trt.pipeline.process import check_realtime, pin_process, raise_thread
from amr_trt.pipeline.routes import Lane, Route
from amr_trt.pipeline.scheduler import Listener, Scheduler

log = logging.getLogger(__name__)


class Pipeline(ExitStack):
    """Ready and warm once made. Frames go in through `scheduler`, after its `accept`."""

    takes_refused_models = True  # To measure one is fine; to drive on it is not.

    def __init__(
        self, config: PipelineConfig, listener: Listener, stages: Stages | None = None
    ) -> None:
        super().__init__()
        self.config = config
        try:
            self._open(listener, stages or {})
        except BaseException:
            self.close()
            raise

    def describe(self) -> dict[str, Any]:
        return self.backend.describe()

    def precision(self, lane: Lane) -> str:
        """What runs, which a tuned route or the CPU makes other than what was asked for."""
        tuned = self.describe().get("tuned_precision", {})
        floats = tuned.get(lane.model.name, lane.config.precision)
        return "int8+" * lane.model.quantized + (
            "fp32" if self.backend.name == "cpu" else str(floats)
        )

    def _open(self, listener: Listener, stages: Stages) -> None:
        config, lock = self.config, threading.Lock()
        # Every cheap check comes before the first build, which takes minutes.
        routes = _routes(config)
        check_realtime(config.realtime_priority)
        pin_process(config.cpu_affinity)
        distinct = {settings.model: settings for settings in config.models}
        models = {name: load_for(config, settings) for name, settings in distinct.items()}
        for name in (name for name in models if models[name].accuracy.get("passed") is False):
            refused = f"{name} failed its accuracy gate (`accuracy.passed`)."
            if not self.takes_refused_models:
                raise UserError(f"{refused} Quantize it again, or run the original model.")
            log.warning("%s The nodes will refuse it.", refused)
        selections = [models[m.model].select(m.score, m.iou, m.classes) for m in config.models]

        self.backend = open_backend(config)
        self.callback(self.backend.close)
        ranks = sorted({settings.priority for settings in config.models})
        self.lanes: dict[str, Lane] = {}
        for settings, selection in zip(config.models, selections, strict=True):
            model = models[settings.model]
            urgency = ranks.index(settings.priority)
            runner = self.backend.open(model, settings.precision, urgency, stages, settings)
            self.callback(runner.close)
            wake, slots = threading.Condition(lock), list(runner.slots)
            self.lanes[settings.name] = Lane(
                settings, model, runner, selection, routes[settings.name], wake, slots
            )

        lanes = list(self.lanes.values())
        # A camera in the process holds one buffer that it fills, and one that waits.
        held = 2 * sum(bool(camera.source) for camera in config.cameras)
        ready = held + sum(lane.runner.depth for lane in lanes)
        pool = BufferPool(self.backend.allocate, ready)
        self.scheduler = Scheduler(lanes, lock, pool, listener, whole_frames=bool(stages))
        for lane in lanes:
            _warm_up(lane, pool)
        for lane in lanes:
            thread = threading.Thread(target=self._serve, args=(lane,), name="lane", daemon=True)
            thread.start()
            self.callback(thread.join)
            self.callback(self.scheduler.close)
        log.info("Running %s on %s.", ", ".join(m.name for m in models.values()), self._hardware())

    def _serve(self, lane: Lane) -> None:
        raise_thread(self.config.realtime_priority)
        self.scheduler.serve(lane)

    def _hardware(self) -> str:
        return "{device}, with {runtime}".format(**self.describe())


def _routes(config: PipelineConfig) -> dict[str, list[Route]]:
    models = {model.name: model for model in config.models}
    routes: dict[str, list[Route]] = {name: [] for name in models}
    for camera in config.cameras:
        for name in dict.fromkeys(camera.models or models):
            if name not in models:
                key = ".".join(filter(None, (camera.name, "models")))
                raise UserError(
                    f"`{key}` names `{name}`, which is not in the inference node's `models`. "
                    + (suggest(name, models) if "" not in models else "Add it there.")
                )
            routes[name].append(Route.between(camera, models[name]))
    for name in (name for name in routes if not routes[name]):
        raise UserError(f"No camera feeds the model `{name}`. Add it to a camera's `models`.")
    return routes


def _warm_up(lane: Lane, pool: BufferPool) -> None:
    """A grey frame through every slot, so that the first real one pays for nothing."""
    model = lane.model
    frame = Frame(Image.from_array(np.full((480, 640, 3), 128, np.uint8)), frame_id="warm_up")
    placement = place((640, 480), model.input_size, model.preprocess.resize)
    parcel = Parcel(frame, None, Shape(frame.image, [placement], whole=True))
    for slot in lane.runner.slots:
        slot.frame, slot.selection, slot.placement = frame, lane.selection, placement
        slot.buffer, slot.image = parcel.stage(pool)
        try:
            lane.runner.submit(slot)
            lane.runner.wait(slot)
        except FrameError as error:
            log.warning("%s, on a plain grey frame: %s", model.name, error)
    parcel.release(pool)
