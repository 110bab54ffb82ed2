"""The user's frames as network inputs. They wait on disk, since hundreds would fill the memory."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from amr_trt.cpu.backend import open_session
from amr_trt.cpu.postprocess import postprocess
from amr_trt.cpu.preprocess import preprocess
from amr_trt.frames.errors import FrameError, UserError
from amr_trt.frames.frame import Frame
from amr_trt.frames.geometry import Placement, place
from amr_trt.frames.results import Selection
from amr_trt.model.description import Model
from amr_trt.optimize.quantize.split import Split, split, thumbnail
from amr_trt.pipeline.config import CameraConfig
from amr_trt.replay.accuracy import Dataset
from amr_trt.replay.matches import Rows
from amr_trt.replay.progress import Progress
from amr_trt.sources.files import Unreadable
from amr_trt.sources.recording import Recording

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    """`number` is its place among the readable frames, and `group` is as in `Split`."""

    number: int
    group: int
    source: str
    placement: Placement
    shape: tuple[int, ...]
    file: IO[bytes]
    offset: int

    def tensor(self) -> NDArray[np.float32]:
        size = 4 * int(np.prod(self.shape))
        content = os.pread(self.file.fileno(), size, self.offset)
        return np.frombuffer(content, np.float32).reshape(self.shape)


@dataclass(frozen=True)
class Data:
    path: Path
    source: Dataset | Recording
    camera: CameraConfig
    max_frames: int

    @property
    def labels(self) -> Dataset | None:
        return self.source if isinstance(self.source, Dataset) else None

    @property
    def count(self) -> int | None:
        return len(self.source.images) if isinstance(self.source, Dataset) else self.source.count

    def frames(self, warn: bool) -> Iterator[Frame]:
        for item in self.source.frames() if isinstance(self.source, Dataset) else self.source:
            if not isinstance(item, Unreadable):
                item.image.bit_depth = self.camera.bit_depth
                yield item
            elif warn:
                log.warning("Dropped %s: %s", item.source, item.reason)


def read_halves(
    data: Data, model: Model, scratch: IO[bytes], progress: Progress
) -> tuple[list[Sample], list[Sample], Split]:
    """The tuning half, and the held-out half."""
    frames = progress(data.frames(True), data.count, "Reading")
    seen = [(thumbnail(frame.image), frame.stamp_ns) for frame in frames]
    halves = split(np.array([t for t, _ in seen]), [stamp for _, stamp in seen], data.max_frames)
    group_of = {n: g for g, group in enumerate(halves.tuning + halves.held_out) for n in group}
    samples, tensor = [], np.zeros(model.tensors[model.input_name], np.float32)
    for number, frame in enumerate(progress(data.frames(False), len(seen), "Preprocessing")):
        if number not in group_of:
            continue
        size = frame.image.width, frame.image.height
        placement = place(size, model.input_size, model.preprocess.resize, data.camera.rotation)
        preprocess(frame.image, placement, model.preprocess, tensor)
        where = tensor.shape, scratch, scratch.tell()
        samples.append(Sample(number, group_of[number], frame.source, placement, *where))
        try:
            scratch.write(tensor.tobytes())
            scratch.flush()
        except OSError as error:
            raise UserError(
                f"Cannot keep the frames in the temporary folder: {error.strerror}. "
                "Set TMPDIR to one with room, or lower `--max-frames`."
            ) from None
    tuning = [sample for sample in samples if sample.group < len(halves.tuning)]
    return tuning, [sample for sample in samples if sample.group >= len(halves.tuning)], halves


def detect(
    model: Model, graph: bytes, samples: Iterable[Sample], selection: Selection
) -> list[Rows]:
    """What `graph`, a variant of the model's own, finds in each sample."""
    session, names, found = open_session(model.name, graph), list(model.outputs), []
    for sample in samples:
        values = session.run(names, {model.input_name: sample.tensor()})
        outputs = dict(zip(names, values, strict=True))
        try:
            found.append(postprocess(outputs, model.head, sample.placement, selection).rows)
        except FrameError as error:
            raise UserError(f"{sample.source}: {error}") from None
    return found
