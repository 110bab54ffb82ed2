"""Segmentation through the whole pipeline, on both back ends."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from amr_trt.core.geometry import RESIZE_MODES, ROTATIONS
from amr_trt.pipeline.config import ModelConfig
from amr_trt.pipeline.serial import Failure
from support.models import brightest_channel, class_numbers
from support.pipelines import Recording, config, detect, frame


def patches(width, height):
    """A picture of 4 x 3 patches that no turn or flip leaves alike, and each pixel's class."""
    plan = np.array([[0, 1, 2, 0], [1, 1, 0, 2], [2, 0, 0, 1]], np.uint8)
    classes = cv2.resize(plan, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    return np.uint8([[0, 0, 200], [0, 200, 0], [200, 0, 0]])[classes], classes


@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize("resize", RESIZE_MODES)
def test_masks_lie_on_the_image_as_it_was_sent(backend, tmp_path, resize, rotation):
    model = brightest_channel(tmp_path, preprocess={"resize": resize})
    scenes = [patches(*size) for size in [(640, 480), (333, 501), (2561, 1441), (40, 30)]]
    results = detect(config(model, backend, rotation=rotation), [frame(s[0]) for s in scenes])
    for result, (_, classes) in zip(results, scenes, strict=True):
        coarse, fine = result.detections.masks
        assert (fine.name, coarse.name, fine.labels[2]) == ("colour", "coarse_0", "blue")
        assert (fine.classes == classes).mean() > 0.93
        assert (coarse.classes == classes).mean() > 0.86


def test_class_numbers_pass_through_and_other_values_are_refused(backend, tmp_path):
    picture = frame(np.zeros((4, 4, 3), np.uint8))
    (result,) = detect(config(class_numbers(tmp_path, [[[0, 1], [2, 1]]]), backend), [picture])
    assert result.detections.masks[0].classes.tolist() == 2 * [[0, 0, 1, 1]] + 2 * [[2, 2, 1, 1]]
    (result,) = detect(config(class_numbers(tmp_path, [[[0, 0.5], [2, 1]]]), backend), [picture])
    assert isinstance(result, Failure) and "not a whole number" in result.reason


def test_nan_gives_no_mask_and_spoils_no_later_one(backend, tmp_path):
    settings = config(class_numbers(tmp_path, [[[0, 1], [2, 1]]]), backend, precision="fp32")
    model = settings.models[0].model
    with open(model, "a") as file:
        file.write("preprocess: {scale: 1}\n")
    white, black = (frame(np.full((8, 8, 3), level, np.uint8)) for level in (255, 0))
    outcomes = detect(settings, [white, white, black, black])
    assert [isinstance(outcome, Failure) for outcome in outcomes] == [True, True, False, False]
    assert "NaN" in outcomes[0].reason


def test_twinlitenet_beside_a_detector_agrees_with_onnx_runtime(backend, shared, yolox):
    import onnxruntime

    path = str(shared / "models/twinlitenet.onnx")
    session = onnxruntime.InferenceSession(path)
    models = ModelConfig(name="boxes", model=yolox), ModelConfig(name="floor", model=path)
    roads = [cv2.imread(str(file)) for file in sorted((shared / "road").iterdir())]
    with Recording(replace(config(yolox, backend), models=models)) as pipeline:
        for number, road in enumerate(roads):
            pipeline.scheduler.offer("", frame(road, number), patient=True)
        pipeline.scheduler.drain()
    results = {(r.model, r.frame.stamp_ns): r.detections for r in pipeline.results}
    assert sum(len(results["boxes", number].rows) for number in range(len(roads))) > 4
    for number, road in enumerate(roads):
        pixels = cv2.dnn.blobFromImage(road, 1 / 255, (640, 360), swapRB=True)
        outputs = session.run(["da", "ll"], {"images": pixels})
        for mask, output in zip(results["floor", number].masks, outputs, strict=True):
            expected = np.uint8(output[0].argmax(0)).repeat(2, 0).repeat(2, 1)
            agreement = (mask.classes == expected).mean()
            overlap = (mask.classes & expected).sum() / (mask.classes | expected).sum()
            print(f"{number} {mask.name}: agreement {agreement:.5f}, IoU {overlap:.4f}")
            assert agreement >= 0.99 and overlap > 0.9  # Lanes are too thin to move the first.
