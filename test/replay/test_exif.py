"""The commands turn photographs by their tag, unless the user gives a rotation."""

import json

import pytest
from PIL import Image


@pytest.fixture
def tagged(replays):
    """The squares stored on their side, with the tag that sets them upright."""
    folder, exif = replays.folder / "tagged", Image.Exif()
    folder.mkdir()
    exif[0x112] = 6
    for path in replays.pictures.iterdir():
        with Image.open(path) as upright:
            upright.transpose(Image.ROTATE_90).save(folder / path.name, exif=exif)
    return folder


def test_tagged_photographs_pass_against_upright_ones(replays, tagged):
    replays.golden()
    assert replays.against(input=tagged)[0] == 0
    assert replays.against("--rotation", 0, input=tagged)[0] == 1


def test_a_golden_run_of_stored_pixels_names_the_tag(replays, tagged):
    replays.golden("--rotation", 0, input=tagged)
    code, figures = replays.against(input=tagged)
    assert code == 1 and "EXIF" in json.dumps(figures)


@pytest.mark.parametrize(
    ("defaults", "own", "expected"),
    [({}, {}, 1), ({"rotation": 0}, {}, 0), ({}, {"rotation": 0}, 0)],
)
def test_a_suite_s_rotation_overrides_the_tag(replays, tagged, defaults, own, expected):
    golden, suite = replays.golden("--rotation", 0, input=tagged), replays.folder / "suite.yaml"
    defaults = {"model": str(replays.model), "backend": "cpu", **defaults}
    bags = [{"bag": str(tagged), "golden": str(golden), **own}]
    suite.write_text(json.dumps({"version": 1, "defaults": defaults, "bags": bags}))
    assert replays.command("suite", suite, "--out", replays.folder / "out")[0] == expected


def test_eval_scores_tagged_photographs_as_upright_ones(replays, tagged):
    def score(folder, *flags):
        flags += "--coco", replays.folder / "labels.json", "--model", replays.model, "--json"
        printed = replays.command("eval", "--images", folder, "--backend", "cpu", *flags)[1]
        return json.loads(printed)["mAP"]

    assert score(tagged) == score(replays.pictures) > 90
    assert score(tagged, "--rotation", 0) < 20
