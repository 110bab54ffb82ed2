"""All that follows the models' results, for all of a robot's cameras.

The nodes publish what it gives, and replay stores that. It knows no ROS and no time but its
`clock`, and is for one thread at a time, except where a method says otherwise.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from amr_trt.core.checks import BLANK, LONGEST_LOOP, REPEATING, Checks, Repeats, judge_age
from amr_trt.core.errors import UserError, causes
from amr_trt.core.frame import Frame
from amr_trt.core.health import Fault, Problem
from amr_trt.core.kernels import KernelJob
from amr_trt.core.observers import Observers
from amr_trt.core.results import Detections, Result, Selection
from amr_trt.model.description import Choices
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.depth import Depth
from amr_trt.scene.events import (
    GAP_S,
    Calibration,
    DepthImage,
    Event,
    LidarReading,
    Output,
    Outputs,
    Sighting,
    Tracked,
)
from amr_trt.scene.evidence import Evidence
from amr_trt.scene.lidars import Lidars, LidarSetup
from amr_trt.scene.memory import Memory
from amr_trt.scene.people import NO_SCENE, STALE, PeopleLimit, RearWatch, slowest
from amr_trt.scene.records import Blindness, Ints
from amr_trt.scene.scene import Scene
from amr_trt.scene.tracking.config import ReuseConfig, TrackConfig
from amr_trt.scene.tracking.reuse import Reuse
from amr_trt.scene.transforms import TransformBuffer
from amr_trt.scene.waiting import Backlog
from amr_trt.sensors.camera.checks import PictureRepeats, glance, judge_picture

_SCORES = 0.5, 0.8  # The highest `score` for any model, and for one that has yet to see a person.
_DOCKED = {*BLANK, Fault.BAD_DEPTH, Fault.NO_VIEW}
_DEPTH_REPEATS = (
    "Its depth images repeat. Restart the camera. For a simulator without noise, set `frozen_s` "
    "to 0."
)


@dataclass(frozen=True)
class CameraSetup:
    scene: SceneConfig
    models: Sequence[str] = ("",)
    checks: Checks = field(default_factory=Checks)
    tracking: TrackConfig = field(default_factory=TrackConfig)
    reuse: ReuseConfig = field(default_factory=ReuseConfig)
    loops: bool = False  # It is a video file, which is meant to start again.


@dataclass(slots=True)
class _Pending:
    """A result that has yet to be tracked, or measured."""

    sighting: Sighting
    ids: Ints | None = None


@dataclass
class _RouteState:
    """One model on one camera. The first four belong to the model's thread."""

    reuse: Reuse
    repeats: PictureRepeats
    selection: Selection | None = None
    labels: tuple[str, ...] = ()  # Of the last result.
    tracked_as: object = None
    backlog: Backlog[_Pending] = field(default_factory=Backlog)
    fresh_m: float = 0.0  # The odometer at the last picture that was new.
    best_scores: dict[str, float] = field(default_factory=dict)  # By `_kind`.


class _CameraState:
    def __init__(self, setup: CameraSetup, scene: Scene) -> None:
        self.checks, reuse = setup.checks, setup.scene.bounded(setup.reuse)
        self.scene = scene
        longest = 1 if setup.loops else LONGEST_LOOP
        self.routes = {
            model: _RouteState(Reuse(reuse), PictureRepeats(longest)) for model in setup.models
        }
        self.evidence, self.rear = Evidence(scene), RearWatch(scene.transforms)
        # One for each detector, so that each goes stale by itself.
        self.limits = {model: PeopleLimit(setup.scene) for model in scene.detectors}
        self.depth_repeats, self.fresh_depth_m, self.bad_depth = Repeats(), 0.0, ""
        self.measured_s = -math.inf
        self.untracked: deque[_Pending] = deque()
        self._judged: tuple[tuple[int, int] | None, Problem | None] = None, None

    def ready(self, now_s: float) -> list[_Pending]:
        """Each model's result to measure. Of several detectors', the newest comes last, and
        updates the memory for all."""
        scene, routes = self.scene, self.routes.values()
        taken = (r.backlog.take(now_s, lambda it: scene.awaits(it.sighting.result)) for r in routes)
        ready = [each for each in taken if each]
        if len(scene.detectors) > 1:
            ready.sort(key=lambda each: each.sighting.result.frame.stamp_ns)
            results = (each.sighting.result for each in ready)
            if placed := [result for result in results if scene.places(result.model)]:
                scene.leads(placed[-1])
        return ready

    def limit(self, now_s: float) -> tuple[float, str]:
        """In percent, with its cause. A rear camera that is excused must still be working."""
        limits = [limit.explained(now_s) for limit in self.limits.values()]
        if self.rear.excused:
            limits = [limit for limit in limits if limit[1] in (STALE, NO_SCENE)]
        return min(limits, default=(100.0, "none"))

    def judge(self, sighting: Sighting) -> Problem | None:
        """What is wrong with its picture. That is worked out once, for all of a frame's models."""
        frame = sighting.result.frame
        if self._judged[0] != (name := (frame.stamp_ns, frame.arrived_ns)):
            assert sighting.glance
            self._judged = name, judge_picture(sighting.glance, self.checks)
        return self._judged[1]


class Perceiver:
    """`clock` gives seconds that never stand still. TF goes to `transforms`, from any thread.

    `outputs` tells of each output as soon as that is made, on the thread that observes. `measured`
    tells of a camera's `Outputs` even sooner, while they still lack their `objects`.
    """

    def __init__(
        self,
        cameras: Mapping[str, CameraSetup],
        clock: Callable[[], float],
        lidars: Mapping[str, LidarSetup] | None = None,
    ) -> None:
        self.transforms, self._clock = TransformBuffer(), clock
        self.outputs: Observers[[Output]] = Observers()
        self.measured: Observers[[Outputs]] = Observers()
        self._memories: dict[object, Memory] = {}
        self._lidars = Lidars(lidars or {}, self.transforms, self._memory_for)
        self._cameras: dict[str, _CameraState] = {}
        for name, setup in cameras.items():
            # A model's depth is a guess. In a memory of its own, it clears no measured mark.
            memory = self._memory_for(setup.scene, name if setup.scene.depth_model else None)
            ranger = self._lidars if lidars else None
            scene = Scene(
                setup.scene, setup.models, self.transforms, setup.tracking, memory, ranger
            )
            self._cameras[name] = _CameraState(setup, scene)

    def _memory_for(self, config: SceneConfig, owner: str | None = None) -> Memory:
        key = config.odom_frame, config.base_frame, config.resolution_m, config.remembers, owner
        return self._memories.setdefault(key, Memory(config.resolution_m))

    def use_gpu(self, new_job: Callable[[], KernelJob | None]) -> None:
        """Before the first frame. `new_job` is a back end's, which must outlast the last."""
        for camera in self._cameras.values():
            camera.scene.use_gpu(new_job)
        self._lidars.use_gpu(new_job)

    def observe(self, *events: Event) -> list[Output]:
        """Events go in, or none for a tick of the clock; what to publish comes out.

        Every result is tracked. Of those that are ready to be measured, only the newest is.
        """
        outputs: list[Output] = []
        for event in events:
            if isinstance(event, Calibration):
                self._cameras[event.camera].scene.set_camera_info(event.info)
            elif isinstance(event, DepthImage):
                self._add_depth(self._cameras[event.camera], event.depth)
            elif isinstance(event, LidarReading):
                self._lidars.add(event, self._clock())
            else:
                self._admit(camera := self._cameras[event.result.camera], event)
                if not camera.scene.hurries:
                    outputs += self._track_all(camera)
        now_s = self._clock()
        outputs += map(self._tell, self._lidars.measure(now_s))
        for camera in self._cameras.values():
            for pending in camera.ready(now_s):
                self.measured.notify(measured := self._measure(camera, pending))
                outputs += self._track_all(camera)
                outputs.append(self._tell(camera.scene.describe(measured, pending.ids)))
            outputs += self._track_all(camera)
            for route in camera.routes.values():
                if waiting := route.backlog.waiting:
                    camera.judge(waiting[-1][0].sighting)  # While its depth is on the way.
        if all(abs(now_s - camera.measured_s) > GAP_S for camera in self._cameras.values()):
            for camera in self._cameras.values():
                camera.scene.follow_odometry()
        return outputs

    @property
    def waits(self) -> bool:
        """Whether a result or a sweep is held back, as what it needs is on the way."""
        routes = (route for camera in self._cameras.values() for route in camera.routes.values())
        return self._lidars.waits or any(route.backlog.waiting for route in routes)

    def pause(self) -> None:
        """No frames come for a while. The memory stays."""
        self._lidars.pause()
        for camera in self._cameras.values():
            for route in camera.routes.values():
                route.backlog.clear()

    def forget(self, side_m: float = math.inf, operator: bool = False) -> int:
        """How many marks went, of those within a square around the robot.

        Only an `operator` can forget drops, and what no camera sees from here.
        """
        count, now_s = 0, self._clock()
        for memory in self._memories.values():
            looks = [
                camera.scene.look
                for name, camera in self._cameras.items()
                if camera.scene.memory is memory and camera.scene.look
                if abs(now_s - camera.measured_s) < 2 * GAP_S and self.sight(name) is True
            ]
            count += memory.forget(side_m / 2, None if operator else looks)
        return count

    def suppose_dock(self) -> list[str]:
        """Takes it on trust that the cameras that show nothing face a dock, and gives them."""
        return [
            name
            for name, camera in self._cameras.items()
            if isinstance(problem := self.sight(name), Problem) and problem.fault in _DOCKED
            if camera.scene.suppose_dock()
        ]

    # For a model's own thread, while the frame's pixels last. They hold nothing up.

    def sighting(
        self, result: Result, selection: Selection, at_s: float, age_s: float = 0.0
    ) -> Sighting:
        camera, frame = self._cameras[result.camera], result.frame
        route, scene = camera.routes[result.model], camera.scene
        sighting = Sighting(result, at_s, selection.classes, age_s=age_s)
        if scene.config.track and result.detections.has_boxes:
            route.reuse.inferred(frame)
            route.labels = result.labels
        if scene.finds_floor(result.model) or scene.places(result.model):
            sighting.glance, sighting.floor = glance(frame.image), scene.sample_floor(result)
            if camera.checks.frozen_s:
                sighting.repeated_s = route.repeats.add(sighting.glance, frame.image, at_s)
        return sighting

    def stand_in(
        self, frame: Frame, camera: str, model: str, names: tuple[str, ...], selection: Selection
    ) -> Sighting | None:
        """A sighting by which the tracks answer for this frame, if it need not be inferred."""
        route = self._cameras[camera].routes[model]
        if route.selection not in (None, selection) or route.labels not in ((), names):
            route.reuse.reset()
        route.selection = selection
        if (age_ns := route.reuse.reusable_age_ns(frame)) is None:
            return None
        result = Result(frame, camera, model, names, Detections.without_boxes())
        return Sighting(result, self._clock(), reused_ns=age_ns)

    # For any thread.

    def scene(self, camera: str) -> Scene:
        return self._cameras[camera].scene

    def measures(self, camera: str, model: str) -> bool:
        scene = self._cameras[camera].scene
        return scene.finds_floor(model) or scene.places(model) or scene.gives_depth(model)

    def check(self, camera: str, name: str, choices: Choices) -> None:
        """Refuses the settings on which each of this model's frames would fail."""
        self._cameras[camera].scene.check(name, choices)

    def check_score(
        self, camera: str, model: str, old: float, new: float, label: str = "person"
    ) -> None:
        """Refuses a change that would hide all that has a label by which a scene slows."""
        own = self._cameras[camera]
        seen = own.routes[model].best_scores.get(kind := _kind(own.scene.config, label))
        best = max(seen, _SCORES[0]) if seen else _SCORES[1]
        if own.scene.places(model) and new > old and new >= best:
            raise UserError(
                f"A `score` of {new:g} would hide every {kind} from the scene. While it is on, "
                f"keep `score` below {best:.2f}, which is about the best that one gets."
            )

    def speed_percent(self, camera: str) -> float:
        return self._cameras[camera].limit(self._clock())[0]

    def speed_explained(self, camera: str) -> tuple[float, str]:
        return self._cameras[camera].limit(self._clock())

    def sight(self, camera: str) -> Problem | Literal[True] | None:
        """True while the camera gives all its outputs, but for short gaps. None until it has."""
        sights = [r.backlog.sight(self._clock()) for r in self._cameras[camera].routes.values()]
        return next((each for each in sights if isinstance(each, Problem)), any(sights) or None)

    def lidar_sight(self, lidar: str) -> Problem | Literal[True] | None:
        """As `sight`, by the sweeps that have come. It does not notice a lidar that is silent."""
        return self._lidars.sight(lidar, self._clock())

    def _tell(self, output: Output) -> Output:
        self.outputs.notify(output)
        return output

    def _add_depth(self, camera: _CameraState, depth: Depth | str) -> None:
        if isinstance(depth, str):
            camera.bad_depth = depth
            return
        if camera.checks.frozen_s and (digest := depth.digest) is not None:
            depth = replace(depth, repeated_s=camera.depth_repeats.add(digest, self._clock()))
        camera.bad_depth = ""
        camera.scene.add_depth(depth)

    def _admit(self, camera: _CameraState, sighting: Sighting) -> None:
        scene, result = camera.scene, sighting.result
        scene.follow_clock(result.frame)
        camera.untracked.append(pending := _Pending(sighting))
        if sighting.reused_ns is not None:  # It holds nothing new, so it is never measured.
            return
        if scene.gives_depth(result.model) and (depth := result.detections.depth):
            scene.add_depth(Depth(depth.values, result.frame.stamp_ns, result.frame.frame_id))
        if scene.places(result.model):
            scene.vocabulary.note(result.model, result.labels, sighting.classes)
        if scene.finds_floor(result.model) or scene.places(result.model):
            camera.routes[result.model].backlog.add(pending, self._clock())

    def _track_all(self, camera: _CameraState) -> Iterator[Output]:
        while camera.untracked:
            if tracked := _track(camera, camera.untracked.popleft()):
                yield self._tell(tracked)

    def _measure(self, camera: _CameraState, pending: _Pending) -> Outputs:
        scene, sighting, result = camera.scene, pending.sighting, pending.sighting.result
        route = camera.routes[result.model]
        doubt = judge_age(sighting.age_s, camera.checks)
        doubt = doubt or camera.judge(sighting)
        if not doubt and _is_frozen(camera, sighting.repeated_s, route.fresh_m):
            doubt = REPEATING
        shown = sighting.glance if camera.checks.covered_s and not doubt else None
        if wrong := camera.evidence.judge(result.frame, result.model, shown):
            outputs = scene.refuse(result, wrong)
        else:
            judge_depth = partial(self._judge_depth, camera)
            outputs = scene.process(result, pending.ids, doubt, judge_depth, sighting.floor)
        if sighting.repeated_s is None or (doubt and doubt is not REPEATING):
            route.fresh_m = scene.memory.odometer.driven_m
        if camera.bad_depth and outputs.problems and scene.places(result.model):
            outputs.problems.insert(0, Problem(Fault.NO_SCENE, camera.bad_depth))
        if scene.places(result.model):
            self._mind_people(camera, sighting, outputs)
        camera.measured_s = self._clock()
        if blindness := outputs.blindness:
            reasons = causes(*(p.reason for p in outputs.problems if p.fault is not Fault.NONE))
            blindness = Problem(blindness.fault, reasons)
        route.backlog.note(blindness, camera.measured_s)
        return outputs

    def _judge_depth(self, camera: _CameraState, depth: Depth) -> None:
        driven_m = camera.scene.memory.odometer.driven_m
        if depth.repeated_s is None:
            camera.fresh_depth_m = driven_m
        if _is_frozen(camera, depth.repeated_s, camera.fresh_depth_m):
            raise Blindness(Fault.BAD_DEPTH, _DEPTH_REPEATS)

    def _mind_people(self, camera: _CameraState, sighting: Sighting, outputs: Outputs) -> None:
        config, result = camera.scene.config, sighting.result
        route = camera.routes[result.model]
        found, best = result.detections, route.best_scores
        for number, score in zip(found.classes.tolist(), found.scores.tolist(), strict=True):
            if score > best.get(kind := _kind(config, result.labels[number]), 0.0):
                best[kind] = score
        if not config.speed_limit:
            return
        if config.ignore_rear_when_forward:
            camera.rear.look(outputs.view, outputs.stamp_ns)
        if not math.isnan(outputs.person_m):
            seen = outputs.person_m, outputs.person_label
            near = slowest(config, [seen, (outputs.unseen_person_m, outputs.unseen_label)])
            kind = "person" if near[1] in ("", *config.people_classes) else "object"
            cause = kind if near is seen else f"unseen_{kind}"
            cause = NO_SCENE if outputs.blindness and not outputs.person_m else cause
            times = outputs.stamp_ns / 1e9, sighting.at_s
            gap_s = camera.limits[result.model].observe(near[0], *times, cause, near[1])
            # Else a slow model would hold the robot at a crawl, with every status OK.
            if (
                config.people_stale_s < gap_s < math.inf
                and not outputs.blindness
                and route.backlog.whole
            ):
                reason = (
                    f"The speed limit fell to its lowest, as results were {gap_s:.2f} s apart. "
                    "Lower `stride` in a replay, use a faster model or camera, or raise "
                    "`people_stale_s`."
                )
                outputs.note(Problem(Fault.NO_RESULTS, reason), blind=False)
        outputs.speed_percent = camera.limit(sighting.at_s)[0]


def _track(camera: _CameraState, pending: _Pending) -> Tracked | None:
    scene, sighting, result = camera.scene, pending.sighting, pending.sighting.result
    if sighting.reused_ns is not None:
        predicted, known = scene.predict(result.model, result.frame)
        return Tracked(replace(result, detections=predicted), known, sighting.reused_ns)
    route = camera.routes[result.model]
    if route.tracked_as not in (None, meaning := (sighting.classes, result.labels)):
        scene.end_tracks(result.model)
    route.tracked_as, pending.ids = meaning, scene.track(result)
    return None if pending.ids is None else Tracked(result, pending.ids, 0)


def _kind(config: SceneConfig, label: str) -> str:
    return "person" if label in config.people_classes else label


def _is_frozen(camera: _CameraState, repeated_s: float | None, fresh_m: float) -> bool:
    return camera.scene.memory.odometer.shows_frozen(repeated_s, camera.checks, fresh_m)
