import http.server
import os
import threading
from functools import partial

import pytest

from amr_trt.cli.main import main
from amr_trt.core.errors import UserError
from amr_trt.model.load import load_model
from amr_trt.tasks.segmentation.heads import head_name
from support.detector import square_pictures
from support.models import brightest_channel, manifest, tiny_yolox


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"heads": None}, "`heads` is missing"),
        ({"heads": {"color": ["a", "b", "c"]}}, "no output. Did you mean `colour`"),
        ({"heads": {"colour": ["a", "b"]}}, "has 2 classes, but that output is 1x3x64x96"),
        ({"heads": {"colour": ["a"]}}, "from 2 to 255"),
        ({"heads": {"colour": "floor"}}, "expected a list"),
        ({"heads": {"colour": ["a", "", "c"]}}, "Name every class"),
        ({"heads": {"a/b": ["a", "b"], "a.b": ["a", "b"]}}, "share a topic"),
        ({"labels": ["a", "b", "c"]}, "has no `labels`. Use `heads`"),
        ({"family": "yolox"}, "has no `heads`. Use `labels`"),
    ],
)
def test_a_wrong_manifest_is_named(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        load_model(brightest_channel(tmp_path, **keys))


def test_a_bare_file_asks_for_a_manifest(tmp_path):
    os.remove(brightest_channel(tmp_path))
    with pytest.raises(UserError, match="family: segmentation"):
        load_model(str(tmp_path / "brightest.onnx"))


def test_a_copy_of_twinlitenet_takes_our_manifest_and_is_no_detector(shared):
    model = load_model(str(shared / "models/twinlitenet.onnx"))
    assert [(head.tensor, head.labels[1]) for head in model.task.heads] == [
        ("da", "drivable"),
        ("ll", "lane"),
    ]
    with pytest.raises(UserError, match="gives masks"):
        model.require_boxes()


def test_any_output_gives_a_topic_name():
    names = ["da", "/head/out.0", "1432", "__"]
    assert [head_name(name) for name in names] == ["da", "head_out_0", "head_1432", "head"]


def test_a_web_source_is_fetched_once_and_only_if_it_is_the_right_file(tmp_path, monkeypatch):
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    graph = tiny_yolox(tmp_path)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, message in (("missing.onnx", "404"), ("tiny.yaml", "does not have")):
            with pytest.raises(UserError, match=f"cannot download.*{message}"):
                load_model(manifest(graph, source=f"{address}/{name}"))
        assert not list(tmp_path.glob("cache/models/*"))
        path = manifest(graph, source=f"{address}/tiny.onnx")
        first = load_model(path)
        server.shutdown()
    assert load_model(path).graph_sha256 == first.graph_sha256 == load_model(graph).graph_sha256


@pytest.mark.parametrize("command", ["eval", "quantize", "compare"])
def test_commands_that_judge_boxes_refuse_it(tmp_path, capsys, command):
    pictures, labels = square_pictures(tmp_path, count=2)
    flags = {
        "eval": ["--images", pictures, "--coco", labels, "--backend", "cpu"],
        "quantize": ["--data", pictures, "--out", tmp_path / "int8"],
        "compare": ["--data", pictures, "--backend", "cpu"],
    }
    assert main([command, "--model", brightest_channel(tmp_path), *map(str, flags[command])]) == 2
    assert "gives masks" in capsys.readouterr().err
