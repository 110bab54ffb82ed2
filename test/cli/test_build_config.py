"""`amr-trt build --config`, and the benchmark of an update."""

import json
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from amr_trt.backends.cuda.presence import has_gpu
from amr_trt.cli.main import main
from amr_trt.ros.config_file import read_config
from support.fleet import GREY, release
from support.models import LEVEL
from support.pipelines import config, detect, found, frame

pytestmark = pytest.mark.node

SEVERAL = """\
/robot/inference:
  ros__parameters:
    models: [near, far]
    precision: fp32
    near: {model: near.yaml, int8_model: small.yaml}
    far: {model: far.yaml, precision: fp16, fp32_layers: [head]}
/robot/preprocess:
  ros__parameters:
    source: /dev/a_camera_that_this_board_lacks
"""


def test_the_file_is_read_as_the_nodes_read_it(tmp_path, capsys):
    (path := tmp_path / "robot.yaml").write_text(SEVERAL)
    read = read_config(path, "robot", {"optimization_level": 1})
    models = [(m.model, m.int8_model, m.precision, m.fp32_layers) for m in read.models]
    assert models == [("near.yaml", "small.yaml", "fp32", ()), ("far.yaml", "", "fp16", ("head",))]
    assert read.optimization_level == 1

    def refusal(*flags):
        assert main(["build", "--config", str(path), *flags]) == 2
        return capsys.readouterr().err

    assert "does not match /inference" in refusal()
    assert "`--namespace`" in refusal("--namespace", "no good")
    assert "near.yaml" in refusal("--namespace", "robot")
    path.write_text(SEVERAL.replace("precision: fp32", "precison: fp32"))
    assert "Did you mean `precision`" in refusal("--namespace", "robot")
    path.unlink()
    assert "Cannot read" in refusal()


def test_a_board_with_no_network_starts_from_the_folder(backend, tmp_path, monkeypatch, capsys):
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    model = release(tmp_path, "v1", source=f"http://127.0.0.1:{server.server_port}/v1.onnx")
    keys = {"model": model, "backend": backend, "optimization_level": LEVEL}
    (path := tmp_path / "robot.yaml").write_text(json.dumps({"/**": {"ros__parameters": keys}}))
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path / "builder"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with server:
        threading.Thread(target=server.serve_forever).start()
        try:
            assert main(["build", "--config", str(path), "--out", str(tmp_path / "out")]) == 0
        finally:
            server.shutdown()
    _, *files = capsys.readouterr().out.splitlines()
    engine = [] if backend == "cpu" else ["json", "plan"]  # The plan, and its check's verdict.
    assert [name.rpartition(".")[2] for name in files] == [*engine, "onnx"]
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path / "out"))
    (result,) = detect(replace(config(model, backend), never_build=True), [frame(GREY)])
    assert [label for label, _, _ in found(result)] == ["b"]


def test_a_coming_update_is_named_and_checked_as_the_service_would(tmp_path, capsys):
    keys = {"model": release(tmp_path, "v1"), "backend": "cpu", "model_folder": str(tmp_path)}
    (path := tmp_path / "robot.yaml").write_text(json.dumps({"/**": {"ros__parameters": keys}}))
    release(tmp_path, "v2")
    assert main(["build", "--config", str(path), "--json", "--also", "v2.yaml"]) == 0
    assert json.loads(capsys.readouterr().out)["models"] == ["v1", "v2"]
    assert main(["build", "--config", str(path), "--also", str(tmp_path / "v2.onnx")]) == 2
    assert "not a manifest" in capsys.readouterr().err


@pytest.mark.skipif(has_gpu(), reason="needs a machine with no GPU")
def test_no_gpu_gives_no_folder_without_engines(tmp_path, capsys):
    keys = {"model": release(tmp_path, "v1")}
    (path := tmp_path / "robot.yaml").write_text(json.dumps({"/**": {"ros__parameters": keys}}))
    assert main(["build", "--config", str(path), "--out", str(tmp_path / "out")]) == 2
    assert "needs the NVIDIA GPU" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_gaps_of_an_update_are_measured(tmp_path):
    command = [sys.executable, "-m", "amr_trt", "bench", "--backend", "cpu", "--size", "64x64"]
    dim = {"preprocess": {"scale": 0.5}}  # White would give NaN.
    command += [
        "--model",
        release(tmp_path, "v1", **dim),
        "--update",
        release(tmp_path, "v2", **dim),
    ]
    ran = subprocess.run([*command, "--rate", "50", "--json"], capture_output=True, text=True)
    assert ran.returncode == 0 and ran.stderr.count("v2.yaml runs now") == 2, ran.stderr
    for figures in map(json.loads(ran.stdout).get, ("quiet", "update", "rollback")):
        assert figures["results"] and figures["longest_gap_ms"] >= figures["median_gap_ms"] > 0
