import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from amr_trt.cli.main import main
from amr_trt.core.frame import Frame
from amr_trt.core.image import Image
from amr_trt.core.results import Result
from amr_trt.model.load import load_model
from amr_trt.pipeline.config import ModelConfig, PipelineConfig
from amr_trt.pipeline.serial import SerialPipeline
from amr_trt.replay.suite import read_jobs
from amr_trt.sensors.camera.messages import IMAGE
from amr_trt.sources.bags.incidents import IncidentFolder, Setup
from amr_trt.sources.bags.message import Topic
from amr_trt.sources.bags.ring import Ring
from amr_trt.tasks.boxes.messages import DETECTIONS, pack
from replay.drives import floor_model
from support.detector import square_detector, squares


@pytest.fixture
def model(tmp_path):
    (tmp_path / "robot").mkdir()
    return Path(square_detector(tmp_path / "robot"))


@pytest.fixture
def record(tmp_path, model):
    ring, sha256 = Ring(600, 2**20), load_model(str(model)).sha256
    frames = [Frame(Image.from_array(squares((2, n))), n * 10**8) for n in range(1, 4)]
    config = PipelineConfig(models=(ModelConfig(model=str(model)),), backend="cpu")
    with SerialPipeline(config) as pipeline:
        for result in pipeline.process(frames):
            assert isinstance(result, Result)
            ring.add_frame(Topic("/image", IMAGE), frames[result.frame.stamp_ns // 10**8 - 1])
            ring.add(Topic("/detections", DETECTIONS), pack(result))

    def save(*more, **settings):
        settings = {"topic": "/image", "model": str(model), "backend": "cpu", **settings}
        setup = Setup("", settings, {"model": sha256}, "/detections", {})
        setups = [replace(setup, **own) for own in more or [{}]]
        return IncidentFolder(tmp_path / "incidents", 2**20).save(ring.snapshot(), "", setups)

    return save


@pytest.fixture
def replay(tmp_path, capsys):
    def run(path, *flags):
        code = main(["replay", *map(str, (path, "--out", tmp_path / "out", "--overwrite", *flags))])
        return code, "".join(capsys.readouterr())

    return run


def test_it_says_whether_it_reproduced_and_flags_win(record, replay):
    assert "Reproduced: all 3 frames" in replay(record())[1]
    assert "Not reproduced" in replay(record(score=0.25), "--score", "1")[1]
    path = record(classes=["crate"])
    assert "Not reproduced: 3 of 3" in replay(path)[1]
    assert "Reproduced" in replay(path, "--classes", "person")[1]


def test_the_model_is_found_by_its_hash_or_named(record, replay, model, tmp_path):
    path = record()
    square_detector(path.parent)
    square_detector(model.parent, gain=2.0)
    assert "Reproduced" in replay(path)[1]
    (path.parent / model.name).unlink()
    code, text = replay(path)
    assert code == 2 and "has another hash" in text and "`--model`" in text
    assert "The robot ran another model" in replay(path, "--model", model)[1]
    model.unlink()
    assert "not on this machine" in replay(path)[1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"family": "own.py:Own"}, "runs code"),
        ({"source": "https://models.invalid/m.onnx"}, "downloads"),
        ({"source": "m.engine"}, "can hold code"),
    ],
)
def test_an_incident_runs_and_fetches_nothing(record, replay, model, monkeypatch, change, cause):
    path, ran = record(), model.with_name("ran")
    monkeypatch.setattr("amr_trt.model.fetch.urlopen", lambda *_, **__: ran.touch())
    model.with_name("own.py").write_text(f"open({str(ran)!r}, 'w').close()")
    model.write_text(yaml.safe_dump(yaml.safe_load(model.read_text()) | change))
    code, text = replay(path)
    assert code == 2 and cause in text and not ran.exists()


def test_it_chooses_no_library_file_or_tolerance_and_a_suite_wins(record, tmp_path):
    unsafe = {"plugins": ["x.so"], "build_route": "-x=1", "calibration": "x", "max_missing": 99}
    bag = {"bag": str(record(**unsafe, score=0.4, iou=0.3, rotation=90)), "golden": "g", "iou": 0.5}
    suite = {"version": 1, "defaults": {"rotation": 0}, "bags": [bag]}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    (job,) = read_jobs(tmp_path / "suite.yaml", {})
    (settings,) = job.config.models
    assert (settings.score, settings.iou, job.config.cameras[0].rotation) == (0.4, 0.5, 0)
    assert not (settings.plugins or settings.build_route or job.scene.config.calibration)
    assert job.tolerances.max_missing != 99


def test_boxes_replay_where_the_scenes_inputs_were_the_fault(record, replay, caplog):
    inputs = {"depth_topic": "/depth", "camera_info_topic": "/camera_info"}
    code, text = replay(record(obstacles=True, depth=True, track=True, **inputs))
    assert code == 0 and "Reproduced" in text
    assert "Nothing came on /camera_info" in text + caplog.text


def test_a_bad_setting_is_named(record, replay):
    code, text = replay(record(score="high"))
    assert code == 2 and "its `score`" in text


def test_a_joint_scene_needs_its_names_and_they_must_be_plain(record, replay):
    assert "add `--config`" in replay(record(joint_scene=True))[1]  # As it was once stored.
    parts = ({"model": name, "scene": {"track": True}} for name in ("a", "../b"))
    code, text = replay(record(*parts, joint_scene=True))
    assert code == 2 and "`../b`" in text


def test_a_suites_new_floor_model_leaves_an_incidents_detector(record, model, tmp_path):
    old, new = floor_model(tmp_path), floor_model(tmp_path, "new")
    bags = [{"bag": str(record()), "golden": "a"}, {"bag": "b", "golden": "b", "model": old}]
    (file := tmp_path / "suite.yaml").write_text(json.dumps({"version": 1, "bags": bags}))
    jobs = read_jobs(file, {"model": new})
    assert [job.config.models[0].model for job in jobs] == [str(model), new]
