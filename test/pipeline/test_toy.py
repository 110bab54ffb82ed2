"""A task and a sensor that the package has never heard of, in the scheduler."""

import zlib

import numpy as np
import pytest

from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from support.models import sonar_model, tiny_yolox
from support.pipelines import Recording, config, detect
from support.toy import PackedRanges, Ranges


def ranges(nearest):
    return np.where(np.arange(16) == nearest, 1, 5).astype(np.float32).view(np.uint8)


def packed(nearest, kind=PackedRanges):
    return Frame(kind(np.frombuffer(zlib.compress(ranges(nearest)), np.uint8)))


@pytest.mark.parametrize("family", ["SonarFamily", "SonarFamilyWithKernel"])
def test_they_run_with_or_without_kernels(backend, tmp_path, family):
    damaged = Frame(PackedRanges(np.zeros(9, np.uint8)))
    frames = [Frame(Ranges(ranges(3))), packed(15), damaged, packed(0)]
    outcomes = detect(config(sonar_model(tmp_path, family), backend), frames)
    (failure,) = [outcome for outcome in outcomes if outcome.frame is damaged]
    assert "ranges are damaged" in failure.reason
    found = [outcome.detections for outcome in outcomes if outcome is not failure]
    assert [one.data["nearest"].tolist() for one in found] == [[0.75, 3], [0.75, 15], [0.75, 0]]
    assert not any(one.has_boxes for one in found)


def test_a_payload_that_no_model_takes_is_never_decoded(tmp_path):
    decoded = []

    class Counted(PackedRanges):
        def decoded(self):
            decoded.append(self)
            return super().decoded()

    with Recording(config(sonar_model(tmp_path), max_rate_hz=0.001)) as pipeline:
        for nearest in range(5):
            pipeline.scheduler.offer("", packed(nearest, Counted))
        pipeline.scheduler.drain()
    assert len(decoded) == len(pipeline.results) == 1


def test_one_source_cannot_feed_two_kinds_of_sensor(tmp_path):
    models = (
        ModelConfig(name="a", model=sonar_model(tmp_path)),
        ModelConfig(name="b", model=tiny_yolox(tmp_path)),
    )
    with pytest.raises(UserError, match="`a` and `b` read different kinds of sensor"):
        Recording(PipelineConfig(models=models, backend="cpu"))
