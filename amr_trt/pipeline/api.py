"""`amr_trt.load`: a model as a Python function, on the same stages as the nodes, with no ROS."""

import os
import threading
import weakref
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amr_trt.core.encodings import TWO_PLANES, Layout, layout_of, pixel_bytes
from amr_trt.core.errors import FrameError, UserError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes, Image, check_size
from amr_trt.core.options import check_section
from amr_trt.core.results import Detections, Result, Tensor
from amr_trt.core.task import Task
from amr_trt.model.load import DEFAULT_MODEL, sensor_of
from amr_trt.pipeline.config import (
    BUILDER_OPTIONS,
    CAMERA_OPTIONS,
    MODEL_OPTIONS,
    PROCESS_OPTIONS,
    SELECTION_OPTIONS,
    PipelineConfig,
)
from amr_trt.pipeline.serial import Failure, SerialPipeline
from amr_trt.sensors.camera.sensor import CameraSensor
from amr_trt.sources.files import read_image

_OPTIONS = {
    **{key: CAMERA_OPTIONS[key] for key in ("rotation", "bit_depth")},
    **SELECTION_OPTIONS,
    "precision": MODEL_OPTIONS["precision"],
    **BUILDER_OPTIONS,
    **{key: PROCESS_OPTIONS[key] for key in ("backend", "memory", "optimization_level")},
}


class Prediction:
    """What a model found in one picture. Boxes are best first, in the picture's pixels."""

    def __init__(self, result: Result, task: Task) -> None:
        self._result, self._task = result, task

    @property
    def boxes(self) -> Tensor:
        """N x 4: x1, y1, x2, y2."""
        return self._boxed().boxes

    @property
    def scores(self) -> Tensor:
        return self._boxed().scores

    @property
    def labels(self) -> list[str]:
        return [self._result.labels[number] for number in self._boxed().classes.tolist()]

    @property
    def truncated(self) -> bool:
        """Whether the model found too many, so that the weakest are left out."""
        return self._result.detections.truncated

    @property
    def masks(self) -> dict[str, Bytes]:
        """Each head's class numbers, at the picture's size."""
        return {mask.name: mask.classes for mask in self._result.detections.masks}

    @property
    def instances(self) -> NDArray[np.bool_]:
        """N x height x width: the pixels of each box's object."""
        found = self._result.detections
        if found.instances is None:
            raise _lacks("instance masks", "yolo_seg")
        masks = np.zeros((len(found), *found.instances.image_size[::-1]), np.bool_)
        for row, box in enumerate(found.boxes):
            where, inside = found.instances.cropped(row, box)
            masks[row][where] = inside
        return masks

    @property
    def keypoints(self) -> Tensor:
        """N x K x 3: x, y and confidence, in the order of the model's `keypoint_names`."""
        if (keypoints := self._result.detections.keypoints) is None:
            raise _lacks("keypoints", "yolo_pose")
        return keypoints

    @property
    def depth(self) -> Tensor:
        """At the picture's size. It is in metres only if the model's `depth_is_metric`."""
        if (depth := self._result.detections.depth) is None:
            raise _lacks("depth", "depth")
        if not depth.values.flags.writeable:
            depth.values = depth.values.copy()
        return depth.values

    def draw(self) -> Bytes:
        """A BGR copy of the picture, with the result on it."""
        return self._task.draw(self._result.frame.payload.to_bgr(), self._result)

    def __repr__(self) -> str:
        found = self._result.detections
        if found.depth:
            return f"<Prediction: {'metric' if found.depth.metric else 'relative'} depth>"
        what = Counter(self.labels) if found.has_boxes else dict.fromkeys(self.masks, "mask")
        return f"<Prediction: {', '.join(f'{n} {name}' for name, n in what.items()) or 'nothing'}>"

    def _boxed(self) -> Detections:
        if not self._result.detections.has_boxes:  # An empty array would mean an empty scene.
            other = "depth" if self._result.detections.depth else "masks"
            raise UserError(f"This model gives no boxes. Read `{other}`, or load a detector.")
        return self._result.detections


def _lacks(what: str, family: str) -> UserError:
    return UserError(f"This model gives no {what}. Load one of the family `{family}`.")


class LoadedModel:
    """Calls from several threads take turns. `close` frees it, and `with` calls that."""

    def __init__(self, config: PipelineConfig) -> None:
        self._pipeline = SerialPipeline(config)
        self._lock = threading.Lock()
        # Its threads hold the pipeline, so a model that is merely dropped would never be freed.
        self._free = weakref.finalize(self, _close_dropped, self._pipeline)
        self.labels = self._pipeline.model.labels
        self.mask_labels = dict(self._pipeline.model.task.mask_labels)
        self.keypoint_names = self._pipeline.model.task.keypoint_names
        self.depth_is_metric = self._pipeline.model.task.has_metric_depth

    def __call__(
        self, picture: NDArray[Any] | str | os.PathLike[str], encoding: str = ""
    ) -> Prediction:
        if isinstance(picture, (str, os.PathLike)):
            if encoding:
                raise UserError("A file says its own encoding. Leave `encoding` out.")
            image = read_image(Path(picture).expanduser(), self._pipeline.sensor.config.exif)
        else:
            image = _image_of(picture, encoding)
        with self._lock:
            if not self._free.alive:
                raise UserError("The model is closed. Load it again.")
            if fault := self._pipeline.scheduler.fault:
                raise fault
            # After Ctrl-C, the answer to an earlier call can still come first.
            *_, outcome = self._pipeline.process([Frame(image)])
        if isinstance(outcome, Failure):
            raise FrameError(outcome.reason)
        return Prediction(outcome, self._pipeline.model.task)

    def close(self) -> None:
        with self._lock:
            if self._free.detach():
                self._pipeline.close()

    def __enter__(self) -> "LoadedModel":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> LoadedModel:
    """`model` is anything that `--model` takes, and `settings` are parameters such as `score`."""
    plain = {key: v.item() if isinstance(v, np.generic) else v for key, v in settings.items()}
    checked = check_section(plain, _OPTIONS, "amr_trt.load")
    if (sensor := sensor_of(os.fspath(model))) is not CameraSensor:
        raise UserError(f"{model} reads {sensor.readings}, and this takes pictures. Give another.")
    given = {key: checked[key] for key in settings}
    return LoadedModel(PipelineConfig.stated({**given, "model": os.fspath(model)}))


def _close_dropped(pipeline: SerialPipeline) -> None:
    """The collector may run in one of the pipeline's own threads, which cannot wait for itself."""
    if threading.current_thread() is threading.main_thread():
        pipeline.close()
    else:
        threading.Thread(target=pipeline.close, name="close").start()


def _image_of(pixels: NDArray[Any], encoding: str) -> Image:
    """A copy, so that `draw` shows this picture even after the caller has reused the array."""
    if not isinstance(pixels, np.ndarray) or pixels.ndim not in (2, 3):
        found = f"shape {pixels.shape}" if isinstance(pixels, np.ndarray) else type(pixels).__name__
        raise FrameError(
            f"The picture is {found}. Give a path, or a NumPy array of height x width x channels."
        )
    if pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise FrameError(f"The picture holds {pixels.dtype}. Give uint8, from 0 to 255, or uint16.")
    height, width, channels = (*pixels.shape, 1)[:3]
    bits = 8 * pixels.itemsize
    if not encoding and channels not in (1, 3, 4):
        raise FrameError(
            f"The picture has shape {pixels.shape}, so {channels} channels. Put its channels last, "
            "or give its `encoding`."
        )
    encoding = encoding or {1: "mono", 3: "bgr", 4: "bgra"}[channels] + str(bits)
    layout = layout_of(encoding)
    if layout.is_wide != (bits == 16) or pixel_bytes(layout) != channels * pixels.itemsize:
        raise FrameError(
            f"The picture is {pixels.dtype} of shape {pixels.shape}, which {encoding} is not. "
            "Correct `encoding`."
        )
    if layout in TWO_PLANES:  # As OpenCV has them, with the second plane below the first.
        height = height // 3 if layout is Layout.NV24 else 2 * height // 3
    check_size(width, height)
    copy = np.empty(pixels.shape, pixels.dtype.newbyteorder("<"))
    if pixels.ndim == 2 or pixels[:1].flags.c_contiguous:
        copy[...] = pixels
    else:  # NumPy would copy such a view, as `[..., ::-1]` is, one pixel at a time.
        for channel in range(channels):
            copy[..., channel] = pixels[..., channel]
    data = copy.view(np.uint8).reshape(-1)
    return Image.checked(data, width, height, width * pixel_bytes(layout), encoding)
