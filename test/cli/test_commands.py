import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest

from amr_trt.backends.cuda.presence import has_gpu
from amr_trt.cli.main import main
from support.models import LEVEL, manifest, tiny_yolox

GREY = np.full((64, 128, 3), 100, np.uint8)


def run(capsys, *arguments):
    code = main([str(argument) for argument in arguments])
    return code, *capsys.readouterr()


def lines(folder):
    return [json.loads(line) for line in (folder / "detections.jsonl").read_text().splitlines()]


def evaluate(capsys, shared, *arguments):
    coco = "--coco", shared / "coco/instances.json", "--images", shared / "coco/images"
    code, out, err = run(capsys, "eval", *coco, "--json", *arguments)
    assert code == 0, err
    return json.loads(out)


def test_yolox_has_its_reference_accuracy(capsys, shared, yolox, backend):
    flags = "--backend", backend, "--optimization-level", LEVEL
    figures = evaluate(capsys, shared, "--model", yolox, *flags)
    assert figures["mAP"] == pytest.approx(27.39, abs=0.2 if backend == "cpu" else 0.5)
    assert figures["settings"]["precision"] == ("fp32" if backend == "cpu" else "fp16")


@pytest.mark.gpu
def test_the_default_model_is_as_accurate_as_in_transformers(capsys, shared):
    figures = evaluate(capsys, shared, "--backend", "tensorrt", "--optimization-level", LEVEL)
    assert figures["mAP"] == pytest.approx(38.98, abs=1)


def test_replay_stores_every_frame_and_accounts_for_the_rest(capsys, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, picture in {"10.png": GREY, '2 "ü".png': GREY, "3.png": GREY + 155}.items():
        (folder / name).write_bytes(cv2.imencode(".png", picture)[1])
    (folder / "4.jpg").write_bytes(b"\xff\xd8\xff no more")
    command = "replay", folder, "--model", tiny_yolox(tmp_path), "--backend", "cpu"
    code, _, err = run(capsys, *command, "--out", out := tmp_path / "out")
    detection = {"label": "1", "score": 0.72, "box": [24, 16, 56, 32], "id": None}
    line = {"stamp_ns": 0, "frame_id": "camera", "detections": [detection]}
    assert code == 0 and lines(out) == [{**line, "source": s} for s in ('2 "ü".png', "10.png")]
    stored = json.loads((out / "run.json").read_text())
    assert stored["format_version"] == 1 and len(stored["model"]["sha256"]) == 64
    assert {d["source"] for d in stored["dropped"]} == {"3.png", "4.jpg"} and "NaN" in err

    code, _, err = run(capsys, *command, "--out", out, "--score", 0.9)
    assert code == 2 and "--overwrite" in err and lines(out)[0]["detections"]
    assert run(capsys, *command, "--out", out, "--score", 0.9, "--overwrite")[0] == 0
    assert [line["detections"] for line in lines(out)] == [[], []]


def test_quantize_never_overwrites_the_original(capsys, tmp_path):
    (export := tmp_path / "export").mkdir()
    path = shutil.move(manifest(tiny_yolox(export), source="export/tiny.onnx"), tmp_path)
    command = "quantize", "--model", path, "--data", tmp_path, "--out", export, "--overwrite"
    code, _, err = run(capsys, *command)
    assert code == 2 and "holds the original" in err


def test_replay_takes_every_frame_of_a_video_in_order(capsys, tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "a.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 10, (128, 64)
    )
    for _ in range(40):
        writer.write(GREY)
    writer.release()
    model = "--model", tiny_yolox(tmp_path), "--backend", "cpu"
    assert run(capsys, "replay", tmp_path / "a.avi", *model, "--out", tmp_path)[0] == 0
    assert [line["stamp_ns"] for line in lines(tmp_path)] == [n * 10**8 for n in range(40)]


def test_eval_with_nothing_found_and_with_pictures_missing(capsys, shared, yolox, tmp_path):
    labels = json.loads((shared / "coco/instances.json").read_text())
    image = labels["images"][0]
    notes = [a for a in labels["annotations"] if a["image_id"] == image["id"]]
    (path := tmp_path / "one.json").write_text(
        json.dumps({**labels, "images": [image], "annotations": notes})
    )
    command = "eval", "--coco", path, "--images", tmp_path, "--model", yolox, "--backend", "cpu"
    code, _, err = run(capsys, *command)
    assert code == 2 and image["file_name"] in err
    shutil.copy(shared / "coco/images" / image["file_name"], tmp_path)
    assert json.loads(run(capsys, *command, "--score", 1, "--json")[1])["mAP"] == 0
    for key, value in [("iscrowd", "0"), ("area", -1), ("bbox", [0, 0, float("nan"), 1])]:
        path.write_text(json.dumps({**labels, "annotations": [{**notes[0], key: value}]}))
        code, _, err = run(capsys, *command)
        assert code == 2 and f"bad `{key}`" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replai"], "Did you mean `replay`?"),
        (["replay", "x", "--out", "y", "--scor", "1"], "Did you mean `--score`?"),
        (["replay", "x", "--out", "y", "--score", "nan"], "`--score` is nan"),
        (["replay", "x", "--out", "y"], "x does not exist"),
        (["build", "--precision", "fp61"], "`--precision` is 'fp61'"),
        (["eval", "--coco", __file__, "--images", "."], "is not JSON"),
        (["bench", "--size", "big"], "WIDTHxHEIGHT"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(capsys, arguments, message):
    code, out, err = run(capsys, *arguments)
    assert (code, out) == (2, "") and message in err and err.count("\n") == 1


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_tensorrt_is_never_swapped_for_the_cpu(capsys, tmp_path):
    cv2.imwrite(str(picture := tmp_path / "a.png"), GREY)
    command = "replay", picture, "--model", tiny_yolox(tmp_path), "--out", tmp_path
    code, _, err = run(capsys, *command, "--backend", "tensorrt")
    assert code == 2 and "none is visible" in err
    code, _, err = run(capsys, *command)
    assert code == 0 and "using the cpu back end" in err


def test_replay_needs_neither_ros_nor_gpu_libraries():
    check = "assert not {'rclpy', 'pycuda', 'tensorrt', 'cuda'} & set(sys.modules)"
    code = f"import sys, amr_trt.cli.replay, amr_trt.backends.cpu.backend; {check}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
