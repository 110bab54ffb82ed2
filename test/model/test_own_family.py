"""Families from outside: the example in docs/api.md, as a user would copy it, and the toy task."""

import re

import numpy as np
import pytest

from amr_trt.core.errors import UserError
from amr_trt.core.geometry import place
from amr_trt.core.results import Selection
from amr_trt.model.load import load_model
from amr_trt.tasks.boxes.decode import postprocess
from support.checkout import ROOT
from support.models import constant_model, manifest, sonar_model

MANUAL = (ROOT / "docs/api.md").read_text()
EXAMPLE = re.findall(r"## Your own family.*?```python\n(.*?)```", MANUAL, re.DOTALL)[0]
OUTPUTS = {"boxes": np.zeros((1, 9, 4), "f4"), "scores": np.zeros((1, 9, 3), "f4")}
OUTPUTS["boxes"][0, 2], OUTPUTS["scores"][0, 2, 1] = (8, 4, 30, 20), 0.5


def load(folder, code=EXAMPLE, family="my_family.py:TwoOutputs"):
    (folder / "my_family.py").write_text(code)
    return load_model(manifest(constant_model(folder / "mine.onnx", OUTPUTS), family=family))


def test_the_example_detects(tmp_path):
    model = load(tmp_path)
    placement = place((64, 64), model.picture.size, model.picture.preprocess.resize)
    rows = postprocess(OUTPUTS, model.task.head, placement, Selection()).rows
    assert rows.tolist() == [[8, 4, 30, 20, 0.5, 1]] and model.picture.preprocess.channels == "rgb"


def test_its_name_works_from_another_folder_and_as_a_module(tmp_path, monkeypatch):
    name, other = load(tmp_path).family, tmp_path / "other"
    other.mkdir()
    assert load(other, "", name).task.head.corners
    monkeypatch.syspath_prepend(tmp_path)
    assert load(other, "", "my_family:TwoOutputs").task.head.corners


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class TwoOutputs", "class Other", "has no `TwoOutputs`"),
        ("(Family)", "", "subclass of amr_trt.Family"),
        ("def head", "def heads", "cannot load.*abstract"),
        ("from amr_trt", "from absent", "cannot load.*ModuleNotFoundError"),
        ('"rgb"', '"rbg"', "`preprocess.channels`"),
        ('{"boxes", "scores"}', '{"other"}', "does not fit.*`boxes` 1x9x4.*Expected: `boxes`"),
        ('outputs["scores"]', 'outputs["score"]', "KeyError"),
        ('Columns("boxes")', 'Columns("boxes", 1)', "4 columns from 1 on.*9 rows of 4"),
        ('Columns("boxes")', 'Columns("boxes", transposed=True)', "needs 9 rows"),
        ('Columns("scores")', 'Columns("gone")', "`scores` names `gone`"),
        ("corners=True", "softmax=True", "`scores` needs 9 rows and 4 columns"),
        ("corners=True", "box_scale=(0, 1)", "`box_scale`"),
    ],
)
def test_a_mistake_in_it_is_named(tmp_path, old, new, message):
    assert old in EXAMPLE
    with pytest.raises(UserError, match=message):
        load(tmp_path, EXAMPLE.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("return Nearest()", "return {}['far']", "KeyError: 'far'. Correct its `task`"),
        ("return Nearest()", "pass", "gave NoneType, which is no `Task`"),
        ("return Nearest()", "return Nearest", "which is no `Task`"),
        ("return Nearest()", "raise UserError('Give 8.')", "does not fit.*1x16. Give 8."),
        ("facts.input_shape", "facts.shape", "AttributeError.*Correct its `input`"),
        ("return SonarInput", "SonarInput", "gave NoneType, which is no `ModelInput`"),
        ("def input", "def other", "gave PictureInput, which is no `ModelInput` for Sonar"),
        ("Family):\n    sensor = Sonar", "Family):\n    sensor = 'sonar'", "has a `sensor` that"),
    ],
)
def test_a_mistake_in_a_family_of_another_task_names_the_manifest(tmp_path, old, new, message):
    sonar_model(tmp_path)
    code = "from amr_trt import UserError\n" + (ROOT / "test/support/toy.py").read_text()
    assert code.count(old) == 1
    (tmp_path / "mine.py").write_text(code.replace(old, new))
    path = manifest(str(tmp_path / "sonar.onnx"), family="mine.py:SonarFamily")
    with pytest.raises(UserError, match=f"^{re.escape(str(path))}: .*{message}"):
        load_model(path)
