"""A bag's frames, each after the perceiver has the CameraInfo, TF and sweeps of its time."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count, islice

from amr_trt.core.cdr import carry_nanoseconds
from amr_trt.core.errors import FrameError
from amr_trt.core.frame import Frame
from amr_trt.replay.scene.topics import Topics
from amr_trt.scene import messages
from amr_trt.scene.depth import WAIT_NS, Depth
from amr_trt.scene.events import Calibration, DepthImage, LidarReading
from amr_trt.scene.perceiver import Perceiver
from amr_trt.scene.records import Transform
from amr_trt.scene.transforms import HELD_NS
from amr_trt.sensors.camera.messages import IMAGE, unpack_depth
from amr_trt.sensors.lidar.sensor import LidarSensor
from amr_trt.sources.bags.incidents import read_setups
from amr_trt.sources.bags.message import Message, Topic, fields_of
from amr_trt.sources.bags.storage import ALL_TIME
from amr_trt.sources.files import Unreadable
from amr_trt.sources.recording import BagRecording

_AHEAD_NS = WAIT_NS  # An image's depth and odometry may be recorded after it.
_MOST_WAITING = 64  # In case the times of recording stand still.
_BEFORE_NS = HELD_NS
_MOST_REPEATS = 6  # A link that is sent more often is there in time for the first frame.
_LATCHED_NS = 5 * 10**9  # A recorder can take this long to find /tf_static.
_Held = deque[tuple[int, DepthImage | LidarReading]]  # With when each was recorded.


@dataclass
class _FedCamera:
    name: str
    recording: BagRecording
    topics: Topics
    numbers: Iterator[int] = field(default_factory=count)
    depths: _Held = field(default_factory=deque)


class BagFeed:
    """It reads the bag once, for all cameras. `camera` is that of the last frame.

    `faults` has the latest unreadable message of each topic.
    """

    def __init__(
        self, recording: BagRecording, topics: Topics, perceiver: Perceiver, camera: str = ""
    ) -> None:
        self._recording, self._topics, self._perceiver = recording, topics, perceiver
        self._logged_ns = 0  # Of the last frame.
        self._thinned = any(setup.thinned_s for setup in read_setups(recording.path))
        self.faults: dict[str, str] = {}
        self._waiting: deque[tuple[_FedCamera, Message]] = deque()
        self.lidars: dict[Topic, str] = {}  # The name of each one to read.
        self._sweeps: _Held = deque()
        self.camera, self._cameras = camera, {camera: _FedCamera(camera, recording, topics)}

    def add(self, recording: BagRecording, topics: Topics, camera: str) -> None:
        """Another camera of the same bag."""
        self._cameras[camera] = _FedCamera(camera, recording, topics)
        if not (self._topics.tf or self._topics.tf_static):
            self._topics = topics

    def __iter__(self) -> Iterator[Frame | Unreadable]:
        recording, cameras, waiting = self._recording, self._cameras.values(), self._waiting
        times_ns = recording.times_ns
        wider_ns = range(times_ns.start - _BEFORE_NS, min(times_ns.stop + _AHEAD_NS, ALL_TIME.stop))
        self._tell_latched(wider_ns)
        topics = [t for camera in cameras for t in (camera.recording.images, *camera.topics) if t]
        for message in recording.bag.messages([*topics, *self.lidars], wider_ns):
            if message.topic in (self._topics.tf, self._topics.tf_static):
                self._tell_transforms(message)
            elif message.topic in self.lidars and message.logged_ns >= times_ns.start - _AHEAD_NS:
                self._hold_sweep(message)
            due_ns = message.logged_ns - _AHEAD_NS
            for camera in cameras:
                if message.topic == camera.recording.images:
                    wanted = message.logged_ns in times_ns
                    if wanted and next(camera.numbers) % recording.stride == 0:
                        waiting.append((camera, message))
                elif message.topic == camera.topics.camera_info:
                    waiting.append((camera, message))
                elif message.topic == camera.topics.depth:
                    self._hold_depth(camera, message)
            most = _MOST_WAITING * len(cameras)
            while waiting and (waiting[0][1].logged_ns < due_ns or len(waiting) > most):
                yield from self._next()
            for held in (*(camera.depths for camera in cameras), self._sweeps):
                while held and (held[0][0] < due_ns or len(held) > _MOST_WAITING):
                    self._perceiver.observe(held.popleft()[1])
        while waiting:
            yield from self._next()

    def later(self) -> Iterator[DepthImage | LidarReading]:
        """What came after the last frame, for as long as the nodes would wait."""
        return self._held_until(self._logged_ns + WAIT_NS)

    def _held_until(self, logged_ns: int) -> Iterator[DepthImage | LidarReading]:
        both = self._cameras[self.camera].depths, self._sweeps
        while due := [held for held in both if held and held[0][0] <= logged_ns]:
            yield min(due, key=lambda held: held[0][0]).popleft()[1]

    def _tell_latched(self, times_ns: range) -> None:
        """These may have been sent only once: long before `start`, or after the first image."""
        bag, topics = self._recording.bag, self._topics
        if topics.tf_static:
            until_ns = max(times_ns.start, self._recording.first_ns) + _LATCHED_NS
            for message in bag.messages([topics.tf_static], range(ALL_TIME.start, until_ns)):
                self._tell_transforms(message)
        if topics.tf:
            start_ns = max(times_ns.start, self._recording.first_ns)
            self._tell_mounts(topics.tf, range(start_ns, start_ns + HELD_NS))
        for camera in self._cameras.values():
            if info := camera.topics.camera_info:
                infos = chain(bag.messages([info], times_ns), bag.messages([info]))
                for message in islice(infos, 1):
                    self._tell_info(camera, message)

    def _tell_mounts(self, topic: Topic, times_ns: range) -> None:
        """The robot knew a fixed mount that is repeated on /tf before the recording began."""
        sent: defaultdict[str, list[tuple[Transform, int]]] = defaultdict(list)
        for message in self._recording.bag.messages([topic], times_ns):
            with self._noting(topic):
                for transform, stamp_ns in messages.transforms_in(fields_of(message)):
                    sent[transform.child].append((transform, stamp_ns))
        for samples in sent.values():
            if len(samples) <= _MOST_REPEATS and len({each for each, _ in samples}) == 1:
                self._perceiver.transforms.add(*samples[0])

    def _next(self) -> Iterator[Frame | Unreadable]:
        camera, message = self._waiting.popleft()
        if message.topic != camera.recording.images:
            self._tell_info(camera, message)
            return
        self.camera, self._logged_ns = camera.name, message.logged_ns
        for event in self._held_until(message.logged_ns):
            self._perceiver.observe(event)
        frame = camera.recording.frame(message)
        if self._thinned and isinstance(frame, Frame):
            self._tell_own_depth(camera, frame)
            self._tell_own_sweeps(camera, frame)
        yield frame

    def _tell_own_depth(self, camera: _FedCamera, frame: Frame) -> None:
        """The perceiver waits for depth by its rhythm, which a thinned incident has lost."""
        tolerance_ms = self._perceiver.scene(camera.name).config.depth_tolerance_ms
        latest_ns = frame.stamp_ns + round(tolerance_ms * 1e6)
        while camera.depths and camera.depths[0][0] <= self._logged_ns + WAIT_NS:
            depth = getattr(camera.depths[0][1], "depth", None)
            if isinstance(depth, Depth) and depth.stamp_ns > latest_ns:
                return
            self._perceiver.observe(camera.depths.popleft()[1])

    def _tell_own_sweeps(self, camera: _FedCamera, frame: Frame) -> None:
        """It waits for those by their rhythm too."""
        tolerance_ms = self._perceiver.scene(camera.name).config.lidar_tolerance_ms
        while self._sweeps and self._sweeps[0][0] <= self._logged_ns + WAIT_NS:
            sweep = self._sweeps[0][1]
            assert isinstance(sweep, LidarReading)
            if sweep.frame.stamp_ns > frame.stamp_ns + tolerance_ms * 1e6:
                return
            self._perceiver.observe(self._sweeps.popleft()[1])

    def _tell_info(self, camera: _FedCamera, message: Message) -> None:
        with self._noting(message.topic):
            info = messages.camera_info(fields_of(message))
            self._perceiver.observe(Calibration(camera.name, info))

    def _hold_depth(self, camera: _FedCamera, message: Message) -> None:
        with self._noting(topic := message.topic):
            depth = Depth(*unpack_depth(carry_nanoseconds(message.cdr()), topic.type != IMAGE))
            camera.depths.append((message.logged_ns, DepthImage(camera.name, depth)))

    def _hold_sweep(self, message: Message) -> None:
        with self._noting(topic := message.topic):
            sweep = LidarSensor.read(carry_nanoseconds(message.cdr()), topic.type, topic.name, 0)
            self._sweeps.append((message.logged_ns, LidarReading(self.lidars[topic], sweep)))

    def _tell_transforms(self, message: Message) -> None:
        with self._noting(message.topic):
            static = message.topic == self._topics.tf_static
            messages.add_transforms(self._perceiver.transforms, fields_of(message), static)

    @contextmanager
    def _noting(self, topic: Topic) -> Iterator[None]:
        try:
            yield
        except FrameError as error:
            self.faults[topic.name] = f"On {topic.name}, {error}"
