"""What a new user does next: exports again, copies the folder, clones without Git LFS."""

import shutil
from pathlib import Path

import pytest

from amr_trt.cli.main import main
from amr_trt.core.errors import UserError
from amr_trt.model.load import load_model
from amr_trt.replay.suite import read_jobs
from amr_trt.sources.bags.bag import Bag
from replay import drives
from support.bags import write_mcap
from support.models import tiny_yolox
from support.tasks import figures_model

INIT = ["init", "a.mcap", "--model", "tiny.onnx"]
BAG = "\n- {bag: a.mcap, golden: g, name: %s}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    write_mcap(Path("a.mcap"), drives.entries(drives.shots(1)))
    tiny_yolox(folder)
    assert main(INIT) == 0
    return folder


def models(folder, *bags, **flags):
    (folder / "suite.yaml").write_text("version: 1\nbags:" + "".join(BAG % bag for bag in bags))
    return [job.config.models[0].model for job in read_jobs(folder / "suite.yaml", flags)]


def test_a_copy_of_the_folder_runs_its_own_model(project):
    clone, bag = (
        shutil.copytree(project, project.with_name("ci")),
        "a, config: robot/perception.yaml",
    )
    assert models(clone, bag) == [str(clone / "tiny.yaml")]
    config = clone / "robot/perception.yaml"
    config.write_text(config.read_text().replace('"tiny.yaml', '"/on/the/robot/tiny.yaml'))
    assert models(clone, bag) == [str(clone / "tiny.yaml")]


@pytest.mark.parametrize(
    ("export", "kept"),
    [
        ({"side": 96}, True),
        ({"classes": 4}, False),
        ({"metadata": {"names": "['x','y','z']"}}, False),
    ],
)
def test_a_new_export_loses_no_answer(project, export, kept):
    manifest = Path("tiny.yaml")
    manifest.write_text(mine := manifest.read_text() + "labels: [a, b, c]  # Mine.\n")
    tiny_yolox(project, **export)
    with pytest.raises(UserError, match=r"init --model tiny\.onnx --overwrite"):
        load_model("tiny.yaml")
    assert main(INIT) == 2 and manifest.read_text() == mine
    assert main([*INIT, "--overwrite"]) == 0
    assert (load_model("tiny.yaml").labels == ("a", "b", "c")) == kept
    assert "# Mine." in Path("tiny.yaml" if kept else "tiny.yaml.old").read_text()


def test_a_pointer_of_git_lfs_is_named():
    for name in ("a.mcap", "tiny.onnx"):
        Path(name).write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    for read, name in ((Bag, Path("a.mcap")), (load_model, "tiny.yaml")):
        with pytest.raises(UserError, match="git lfs pull"):
            read(name)


def test_a_pose_model_replaces_a_detector_only_if_no_bag_has_poses(project):
    new, boxes = figures_model(project), "a, model: tiny.yaml"
    assert models(project, boxes, model=new) == [new]
    assert models(project, boxes, f"b, model: {new}", model=new) == [f"{project}/tiny.yaml", new]
