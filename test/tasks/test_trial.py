"""An update of a model whose task the package has never heard of."""

import gc
import re
import shutil
import weakref
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from amr_trt.cli.main import main
from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.task import Task
from amr_trt.core.trial import TrialNotes, TrialRules
from amr_trt.pipeline.update.updater import Updater
from support import toy
from support.models import manifest, sonar_model
from support.pipelines import Recording, config


class NoBolder(TrialRules):
    def judge(self, new, selection, samples, found):
        for sample, now in zip(samples, found, strict=True):
            if now.data["nearest"][0] > sample.found.data["nearest"][0]:
                raise UserError(f"{new.name} sees more room than there was.")
        return TrialNotes(f"ranges: {len(found)}", "It sees no more room.")


@pytest.fixture
def sonar(tmp_path):
    """Its family is code, which an update runs only if it is signed and in `model_folder`."""

    def release(radius_m):
        (folder := tmp_path / str(radius_m)).mkdir()
        sonar_model(folder, radius_m=radius_m)
        shutil.copy(toy.__file__, folder)
        path = manifest(str(folder / "sonar.onnx"), family="toy.py:SonarFamily")
        assert main(["sign", path, "--key", key]) == 0
        return path

    key = str(tmp_path / "key")
    assert main(["sign", "--new-key", key]) == 0
    places = {"model_folder": str(tmp_path), "model_state": str(tmp_path / "state.json")}
    settings = config(release(0.25), "cpu", timeout_s=30.0)
    settings = replace(settings, trusted_keys=(f"{key}.pub",), **places)
    with ExitStack() as stack:
        pipeline = stack.enter_context(Recording(settings))
        updater = stack.enter_context(closing(Updater(pipeline)))

        def nearest_m():
            pipeline.scheduler.offer("", Frame(toy.Ranges(np.ones(16, np.float32).view(np.uint8))))
            pipeline.scheduler.drain()
            return pipeline.results[-1].detections.data["nearest"][0]

        yield nearest_m, lambda radius_m: updater.update("", release(radius_m)).result()


def test_a_task_with_no_rules_is_updated_and_says_so(sonar):
    nearest_m, update = sonar
    assert nearest_m() == 0.75
    done, message = update(0.5)
    assert done and "no rule to compare" in message, message
    assert nearest_m() == 0.5


def test_a_tasks_own_rules_decide(sonar, monkeypatch):
    monkeypatch.setattr(Task, "trial", NoBolder())
    nearest_m, update = sonar
    assert nearest_m() == 0.75
    done, message = update(0.0)
    assert not done and "more room than there was" in message and nearest_m() == 0.75
    done, message = update(0.5)
    assert done and message.endswith("It sees no more room."), message
    assert re.search(r"frames: ([12]); ranges: \1; ", message)  # Frames 2 s apart are both kept.


def test_a_closed_updater_holds_nothing(tmp_path):
    with Recording(config(sonar_model(tmp_path), "cpu")) as pipeline:
        gc.disable()
        try:
            with closing(Updater(pipeline)) as updater:
                parts = [weakref.ref(part) for part in (updater, updater._recent)]
            del updater
            assert [part() for part in parts] == [None, None]
        finally:
            gc.enable()
