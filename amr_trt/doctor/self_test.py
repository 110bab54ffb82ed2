"""The real pipeline on this board: first against the CPU reference, and then timed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from amr_trt.backends.cuda.presence import has_gpu
from amr_trt.bench.agreement import Disagreement, Found, check_agreement
from amr_trt.bench.pictures import load_pictures
from amr_trt.core.errors import GpuFault, UserError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes, Image
from amr_trt.doctor.finding import (
    DIFFERS,
    GPU_FAULT,
    OK,
    SKIP,
    WARN,
    Finding,
    failure,
    refusal,
)
from amr_trt.model.load import load_model
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.serial import Failure, SerialPipeline
from amr_trt.sensors.camera.input import portraits
from amr_trt.tasks.boxes.comparison import SCORE_SLACK

_SIZE = 1920, 1080
_GPU_FRAMES, _CPU_FRAMES = 100, 8
_SURE = 0.5  # Weaker detections come and go with a grey level of noise.
_AGREEMENT, _BENCHMARK = "GPU against CPU", "benchmark"


def self_test(
    model: str | None, precision: str | None, level: int | None, images: Path | None, with_ros: bool
) -> tuple[list[Finding], dict[str, Any]]:
    """The findings, and as much of the benchmark's report as was made."""
    settings = ModelConfig(
        model=model or ModelConfig.model, precision=precision or ModelConfig.precision
    )
    level = PipelineConfig.optimization_level if level is None else level
    config = PipelineConfig(models=(settings,), optimization_level=level)
    findings: list[Finding] = []
    report: dict[str, Any] = {}
    check = _AGREEMENT
    try:
        if not load_model(settings.model).task.has_boxes:
            raise UserError(f"{model} gives masks, and no boxes. Give `--model` a detector.")
        pictures = load_pictures(images, _SIZE) if images else portraits(_SIZE)
        if has_gpu():
            findings.append(compare(config, replace(config, backend="cpu"), pictures))
        else:
            findings.append(Finding(check, SKIP, "It needs a GPU."))
        check = _BENCHMARK
        if with_ros:
            findings.append(_benchmark(config, pictures, report))
        else:
            findings.append(Finding(check, SKIP, "It needs ROS and cv_bridge."))
    except Disagreement as error:
        findings.append(refusal(check, error, DIFFERS))
    except UserError as error:
        findings.append(refusal(check, error))
    except GpuFault as error:
        fix = "Reboot. If it happens again, attach this file to a bug report."
        findings.append(failure(check, str(error), fix, GPU_FAULT))
    return findings, report


def compare(
    config: PipelineConfig, reference: PipelineConfig, pictures: Sequence[Bytes]
) -> Finding:
    """Kernels, engine and graphs together, on each family of encodings."""
    images = encoded(pictures)
    ours, theirs = (list(_detect(each, images.values())) for each in (config, reference))
    check_agreement("The CPU reference", ours, theirs, _SURE - SCORE_SLACK)
    if not (count := sum(score > _SURE for found in theirs for _, score, _ in found)):
        fix = "Give `--images` that hold what this model detects."
        return Finding(_AGREEMENT, WARN, "Nothing was detected, so nothing was compared.", fix)
    return Finding(_AGREEMENT, OK, f"They agree on {count} detections, in {', '.join(images)}.")


def _detect(config: PipelineConfig, images: Iterable[Image]) -> Iterator[Found]:
    with SerialPipeline(config) as pipeline:
        for outcome in pipeline.process(map(Frame, images)):
            if isinstance(outcome, Failure):
                raise Disagreement(f"A frame gave no result: {outcome.reason}")
            yield outcome.detections.named(outcome.labels)


def _benchmark(
    config: PipelineConfig, pictures: Sequence[Bytes], report: dict[str, Any]
) -> Finding:
    from amr_trt.bench.suite import Plan, benchmark  # It needs ROS.

    frames = _GPU_FRAMES if has_gpu() else _CPU_FRAMES
    benchmark(config, pictures, Plan(["process"], frames), report)
    paths = report["paths"]
    found = (
        "{model}, {precision}, {size}: ".format(**report["settings"])
        + f"p50 {paths['memory']['p50_ms']:.2f} ms a frame; the bare engine "
        f"{paths['floor']['p50_ms']:.2f} ms; {paths['overlapped']['throughput_hz']:.0f} frames/s."
    )
    if report["notes"]:
        return Finding(
            _BENCHMARK, WARN, " ".join([found, *report["notes"]]), "See docs/engines.md."
        )
    return Finding(_BENCHMARK, OK, found)


def encoded(pictures: Sequence[Bytes]) -> dict[str, Image]:
    """Pictures as cameras send them, in one encoding of each family. Their sides must be even."""
    images = {}
    for encoding, bgr in zip(_ENCODERS, cycle(pictures)):
        rows, (height, width) = _ENCODERS[encoding](bgr), bgr.shape[:2]
        images[encoding] = Image.checked(rows.ravel(), width, height, rows.shape[1], encoding)
    return images


def _planes(bgr: Bytes) -> tuple[Bytes, Bytes]:
    """Luma, and half as many rows of U and V in turn."""
    height, width = bgr.shape[:2]
    planar = np.asarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420), np.uint8)
    return planar[:height], planar[height:].reshape(2, -1).T.reshape(-1, width)


def _yuyv(bgr: Bytes) -> Bytes:
    luma, chroma = _planes(bgr)
    return np.dstack([luma, chroma.repeat(2, axis=0)]).reshape(len(bgr), -1)


def _bayer(bgr: Bytes) -> Bytes:
    mosaic = bgr[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = bgr[::2, ::2, 2], bgr[1::2, 1::2, 0]
    return mosaic


_ENCODERS: dict[str, Callable[[Bytes], Bytes]] = {
    "bgr8": lambda bgr: bgr.reshape(len(bgr), -1),
    "rgb8": lambda bgr: bgr[..., ::-1].reshape(len(bgr), -1),
    "mono8": lambda bgr: bgr[..., 1].copy(),
    "yuyv": _yuyv,
    "nv12": lambda bgr: np.vstack(_planes(bgr)),
    "bayer_rggb8": _bayer,
}
