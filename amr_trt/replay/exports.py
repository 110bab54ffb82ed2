"""A replay for people to watch: a video of what was found and what no longer is, and an MCAP."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from amr_trt.core.drawing import Caption
from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes
from amr_trt.core.results import Result
from amr_trt.core.task import Task
from amr_trt.replay.golden import StoredFrame
from amr_trt.replay.scene.pictures import annotated
from amr_trt.sources.bags.message import Topic
from amr_trt.sources.bags.writer import BagWriter, output_types, write_bag
from amr_trt.tasks.boxes.changes import Change
from amr_trt.tasks.boxes.masking import NEIGHBOURS, PeopleTrail

_WHITE = (255, 255, 255)
_UNSTAMPED_PERIOD_NS = 100_000_000

Draw = Callable[[Bytes, Result], Bytes]


class Canvas:
    """Draws each result on its frame, masked if need be, and gives the picture to `show`.

    `people` keeps step with `add`. The last pictures are shown when the `with` block ends.
    """

    def __init__(self, show: Callable[[Bytes, Frame], None], people: PeopleTrail | None) -> None:
        self._show, self._people, self._shown = show, people, 0
        self._unmasked: deque[tuple[Result, Draw]] = deque()

    def add(self, result: Result, draw: Draw) -> None:
        if self._people is None:
            self._draw(result, draw)
            return
        self._unmasked.append((replace(result, frame=result.frame.kept()), draw))
        if len(self._unmasked) > NEIGHBOURS:  # A mask needs the people of later frames too.
            self._draw(*self._unmasked.popleft())

    def __enter__(self) -> "Canvas":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        while self._unmasked and not error:
            self._draw(*self._unmasked.popleft())

    def _draw(self, result: Result, draw: Draw) -> None:
        picture = result.frame.payload.to_bgr()
        if self._people is None:
            picture = draw(picture, result)
        else:
            picture = draw(self._people.masked(self._shown, picture), result)
            _label(picture, "people masked")
        self._shown += 1
        self._show(picture, result.frame)


@contextmanager
def video_canvas(path: Path, people: PeopleTrail | None) -> Iterator[Canvas]:
    from amr_trt.sources.video_writer import write_video  # It loads FFmpeg.

    with (
        write_video(path) as writer,
        Canvas(lambda picture, frame: writer.write(picture, frame.stamp_ns), people) as canvas,
    ):
        yield canvas


class Video:
    """A replay's frames, with their scene and their changes from the golden run."""

    def __init__(self, canvas: Canvas, task: Task) -> None:
        self._canvas, self._task = canvas, task

    def add(self, result: Result, changes: Sequence[Change], now: StoredFrame) -> None:
        self._canvas.add(result, partial(self._draw, changes, now))

    def _draw(
        self, changes: Sequence[Change], now: StoredFrame, picture: Bytes, result: Result
    ) -> Bytes:
        if result.detections.data:  # Boxes and masks are drawn as they were stored.
            picture = self._task.draw(picture, result)
        return annotated(picture, now, result.labels, changes=changes)


@contextmanager
def annotated_video(path: Path, task: Task, people: PeopleTrail | None) -> Iterator[Video]:
    with video_canvas(path, people) as canvas:
        yield Video(canvas, task)


def _label(picture: Bytes, text: str) -> None:
    """In the top right corner."""
    caption = Caption(text, max(round(max(picture.shape) / 400), 1))
    left = max(picture.shape[1] - caption.width - 4, 0)
    picture[: caption.height + caption.below + 4, left:] = 0
    caption.write(picture, left + 2, caption.height + 2, _WHITE)


class ResultsMcap:
    """The messages that the nodes would publish for each result, on the task's own topics."""

    def __init__(self, bag: BagWriter, task: Task) -> None:
        self._bag, self._task = bag, task
        self._logged_ns = -_UNSTAMPED_PERIOD_NS

    def add(self, result: Result, ids: Sequence[int] = ()) -> None:
        """Logged at its stamp, to line up with its bag. Pictures have none, and play at 10 Hz."""
        self._logged_ns = result.frame.stamp_ns or self._logged_ns + _UNSTAMPED_PERIOD_NS
        for topic in self._task.topics:
            message = bytes(self._task.pack(topic, result, ids))
            self._bag.add(Topic(f"/{topic.name}", topic.type), self._logged_ns, message)


@contextmanager
def results_mcap(path: Path, task: Task) -> Iterator[ResultsMcap]:
    """The file appears when the block ends."""
    for topic in task.topics:
        if topic.type not in output_types().fielddefs:
            raise UserError(
                f"The model's `{topic.name}` is a {topic.type}, and {path.name} can only define "
                "the standard types of ROS and those of amr_trt's own tasks. Leave `--mcap` out."
            )
    with write_bag(path) as bag:
        yield ResultsMcap(bag, task)
