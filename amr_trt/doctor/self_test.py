"""The real pipeline on this board: checked in each of its ways, and then timed."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle
from timeit import repeat
from typing import Any

import cv2
import numpy as np
import simplejpeg

from amr_trt.backends.cuda.presence import has_gpu
from amr_trt.bench.agreement import Disagreement, Found, check_agreement, unmatched
from amr_trt.bench.pictures import load_pictures
from amr_trt.core.errors import GpuFault, UserError
from amr_trt.core.frame import Frame
from amr_trt.core.image import Bytes, Image
from amr_trt.core.results import Selection
from amr_trt.core.sensor import JpegDecoder
from amr_trt.doctor.finding import (
    DIFFERS,
    GPU_FAULT,
    OK,
    WARN,
    Finding,
    failure,
    logged,
    refusal,
)
from amr_trt.doctor.parts import AGREEMENT, BENCHMARK, BUILDS, JPEG, MAPPED, SelfTest
from amr_trt.doctor.trials import try_tensorrt
from amr_trt.model.load import load_model
from amr_trt.pipeline.backends import open_gpu
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.serial import Failure, SerialPipeline
from amr_trt.sensors.camera.input import portraits
from amr_trt.sensors.camera.jpeg import decode_jpeg
from amr_trt.tasks.boxes.comparison import SCORE_SLACK

_SIZE = 1920, 1080
_GPU_FRAMES, _CPU_FRAMES = 100, 8
_SURE = 0.5  # Weaker detections come and go with a grey level of noise.
_ROUNDS = 3  # So that every buffer is filled again with another picture.
_JPEG_SAMPLINGS = ("420", "422", "444", "Gray")
_JPEG_LEVELS = 2.0  # The mean difference that two decoders' rounding explains.
_ATTACH = "attach this file to a bug report"


def run_part(check: str, test: SelfTest) -> tuple[list[Finding], dict[str, Any]]:
    """One part's findings, and as much of the benchmark's report as was made."""
    report: dict[str, Any] = {}
    try:
        return _part(check, test, report), report
    except Disagreement as error:
        # A model's labels are its owner's business.
        text = re.sub(r", such as a .* at [\d.]+(?=,)", "", str(error))
        return [refusal(check, Disagreement(text), DIFFERS)], report
    except UserError as error:
        return [refusal(check, error)], report
    except GpuFault as error:
        fix = f"Reboot. If it happens again, {_ATTACH}."
        return [failure(check, str(error), fix, GPU_FAULT)], report


def _part(check: str, test: SelfTest, report: dict[str, Any]) -> list[Finding]:
    settings = ModelConfig(
        model=test.model or ModelConfig.model,
        precision=test.precision or ModelConfig.precision,
        prompts=test.prompts,
    )
    config = PipelineConfig(models=(settings,))
    if test.optimization_level is not None:
        config = replace(config, optimization_level=test.optimization_level)
    if check == BUILDS:
        return try_tensorrt(config)
    if check == JPEG:
        with closing(open_gpu(config)) as gpu:
            return [compare_jpeg(gpu.jpeg_decoder(), portraits(_SIZE)[0])]
    if not load_model(settings.model).task.has_boxes:
        raise UserError(f"{test.model} gives no boxes. Give `--model` a detector.")
    pictures = load_pictures(test.images, _SIZE) if test.images else portraits(_SIZE)
    if check == AGREEMENT:
        return [compare(config, replace(config, backend="cpu"), pictures)]
    if check == MAPPED:
        ways = replace(config, memory="mapped"), replace(config, memory="copy")
        return [compare_memory(*ways, pictures)]
    return [_benchmark(config, pictures, report)]


def compare_memory(
    mapped: PipelineConfig, copied: PipelineConfig, pictures: Sequence[Bytes]
) -> Finding:
    """One engine gives one answer, unless the GPU sees other bytes than the CPU wrote."""
    turns = ([*pictures[turn:], *pictures[:turn]] for turn in range(_ROUNDS))
    images = [image for turn in turns for image in encoded(turn).values()]
    ours, theirs = (list(_detect(each, images)) for each in (mapped, copied))
    floor = Selection.score
    if differ := sum(bool(unmatched(a, b, floor)) for a, b in zip(ours, theirs, strict=True)):
        found = f"It and a copy give other detections in {differ} of {len(images)} frames."
        return failure(MAPPED, found, f"Set `memory: copy`, and {_ATTACH}.", DIFFERS)
    if not any(theirs):
        return _nothing_detected(MAPPED)
    return Finding(MAPPED, OK, f"It and a copy give the same detections in {len(images)} frames.")


def compare_jpeg(decoder: JpegDecoder, picture: Bytes) -> Finding:
    """Each kind of JPEG that the GPU takes, and one with a hole in its data, which it must not."""
    fix = f"Set `jpeg_decoder: cpu`, and {_ATTACH}."
    files = {
        sampling: np.frombuffer(simplejpeg.encode_jpeg(picture, 90, "BGR", sampling), np.uint8)
        for sampling in _JPEG_SAMPLINGS
    }
    with logged() as records:
        for sampling, file in files.items():
            if (image := decoder.decode(file)) is None:
                said = (record.getMessage() for record in records)
                found = " ".join([f"The GPU does not decode {sampling}.", *said])
                return Finding(JPEG, WARN, found, "See docs/jetson.md.")
            known = decode_jpeg(file).ravel()
            if (off := cv2.norm(image.data, known, cv2.NORM_L1) / known.size) > _JPEG_LEVELS:
                found = f"Its pixels of {sampling} are off by {off:.1f} levels on average."
                return failure(JPEG, found, fix, DIFFERS)
    whole = files["420"]
    if decoder.decode(np.delete(whole, np.s_[whole.size // 2 : -whole.size // 4])) is not None:
        return failure(JPEG, "It takes a file that lacks a quarter of its data.", fix, DIFFERS)
    gpu_ms, cpu_ms = (
        1e3 * min(repeat(partial(decode, whole), repeat=5, number=1))
        for decode in (decoder.decode, decode_jpeg)
    )
    found = f"{decoder.name} agrees with the CPU on {', '.join(files)}, and refuses damage."
    return Finding(JPEG, OK, f"{found} 1080p takes {gpu_ms:.1f} ms, and {cpu_ms:.1f} on the CPU.")


def _nothing_detected(check: str) -> Finding:
    fix = "Give `--images` that hold what this model detects."
    return Finding(check, WARN, "Nothing was detected, so nothing was compared.", fix)


def compare(
    config: PipelineConfig, reference: PipelineConfig, pictures: Sequence[Bytes]
) -> Finding:
    """Kernels, engine and graphs together, on each family of encodings."""
    images = encoded(pictures)
    with logged() as records:  # Such as of an engine that gave way to FP32.
        ours = list(_detect(config, images.values()))
    theirs = list(_detect(reference, images.values()))
    check_agreement("The CPU reference", ours, theirs, _SURE - SCORE_SLACK)
    if not (count := sum(score > _SURE for found in theirs for _, score, _ in found)):
        return _nothing_detected(AGREEMENT)
    agreed = f"They agree on {count} detections, in {', '.join(images)}."
    if said := [record.getMessage() for record in records]:
        return Finding(AGREEMENT, WARN, " ".join([agreed, *said]), "See docs/engines.md.")
    return Finding(AGREEMENT, OK, agreed)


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
        return Finding(BENCHMARK, WARN, " ".join([found, *report["notes"]]), "See docs/engines.md.")
    return Finding(BENCHMARK, OK, found)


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
