"""Signing, and what loads with trusted keys or from a model folder."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from amr_trt.cli.main import main
from amr_trt.core.errors import UserError
from amr_trt.model.description import EngineFacts
from amr_trt.model.load import load_model
from amr_trt.model.trust import Trust
from support.models import manifest, tiny_yolox

FAMILY = """
from pathlib import Path
from amr_trt.model.families import FAMILIES

Path({mark!r}).touch()
Mine = type(FAMILIES["yolox"])
"""


@pytest.fixture
def key(tmp_path):
    assert main(["sign", "--new-key", str(tmp_path / "key")]) == 0
    return tmp_path / "key"


@pytest.fixture
def keys(key):
    return Trust((key.with_suffix(".pub"),))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


def signed(path, key):
    assert main(["sign", str(path), "--key", str(key)]) == 0
    return str(path)


def refusal(path, trust):
    with pytest.raises(UserError) as caught:
        load_model(str(path), trust=trust)
    return str(caught.value)


def with_code(folder, mark):
    (folder / "mine.py").write_text(FAMILY.format(mark=str(mark)))
    return manifest(tiny_yolox(folder), source="tiny.onnx", family="mine.py:Mine")


def test_only_what_a_trusted_key_signed_loads(folder, key, keys, tmp_path):
    graph = tiny_yolox(folder)
    path = Path(manifest(graph, source="tiny.onnx"))
    assert "not a manifest" in refusal(graph, keys)
    assert "not signed" in refusal(path, keys) and "not signed" in refusal("twinlitenet", keys)
    assert main(["sign", str(path), "--new-key", str(tmp_path / "other")]) == 0
    assert "none of the `trusted_keys`" in refusal(path, keys)
    both = Trust((*keys.keys, tmp_path / "other.pub"))
    assert load_model(str(path), trust=both).graph_sha256 == load_model(graph).graph_sha256

    moved = shutil.copytree(Path(signed(path, key)).parent, tmp_path / "robot") / path.name
    assert load_model(str(moved), trust=keys).family == "yolox"
    tiny_yolox(moved.parent, classes=4)
    assert "`sha256`" in refusal(moved, keys)
    manifest(str(moved.with_suffix(".onnx")), source="tiny.onnx")
    assert "changed since it was signed" in refusal(moved, keys)

    signature = Path(f"{path}.sig")
    content = json.loads(signature.read_text())
    signature.write_text(json.dumps({**content, "sha256": {"manifest": "0" * 64}}))
    assert "none of the `trusted_keys`" in refusal(path, keys)
    for damaged in ("", "[]", json.dumps({**content, "signature": 1})):
        signature.write_text(damaged)
        assert "damaged" in refusal(path, keys)


def test_no_code_runs_before_it_is_verified(folder, key, keys, tmp_path):
    path = with_code(folder, mark := tmp_path / "ran")
    assert "not signed" in refusal(path, keys)
    signed(path, key)
    code = (folder / "mine.py").read_text()
    (folder / "mine.py").write_text(code + "# Edited.\n")
    assert "mine.py has changed" in refusal(path, keys)
    assert not mark.exists()
    (folder / "mine.py").write_text(code)
    assert load_model(path, trust=keys).task.head.classes == 3 and mark.exists()


def test_an_update_keeps_to_its_folder(folder, tmp_path):
    trust, outside = Trust(folder=folder), with_code(tmp_path, mark := tmp_path / "ran")
    graph = tiny_yolox(folder)
    (folder / "link.yaml").symlink_to(outside)
    (folder / "link.onnx").symlink_to(tmp_path / "tiny.onnx")
    (folder / "link.py").symlink_to(tmp_path / "mine.py")
    os.mkfifo(folder / "pipe.onnx")
    for path in (outside, folder / "link.yaml", folder / "../tiny.yaml"):
        assert "outside `model_folder`" in refusal(path, trust)
    for source in ("../tiny.onnx", "link.onnx", str(tmp_path / "tiny.onnx")):
        assert "outside `model_folder`" in refusal(manifest(graph, source=source), trust)
    for family in ("../mine.py:Mine", "link.py:Mine", "amr_trt.model.families:Yolox"):
        assert "outside `model_folder`" in refusal(manifest(graph, family=family), trust)
    assert "downloads nothing" in refusal(manifest(graph, source="file:///tiny.onnx"), trust)
    assert "not a file" in refusal(manifest(graph, source="pipe.onnx"), trust)
    assert not mark.exists()
    assert load_model(manifest(graph), trust=trust).task.head.classes == 3


def test_an_update_runs_code_only_if_it_is_signed(folder, key, keys, tmp_path):
    def inspect(path, *_):
        opened.append(path)
        return EngineFacts("images", (64, 64), {"output": (1, 84, 8)}, {})

    opened, mark = [], tmp_path / "ran"
    (folder / "built.engine").write_bytes(b"a plan")
    paths = with_code(folder, mark), manifest(str(folder / "built.engine"))
    for path in paths:
        for trust, cause in ((Trust(), "runs none"), (keys, "not signed")):
            with pytest.raises(UserError, match=cause):
                load_model(path, inspect, replace(trust, folder=folder))
        signed(path, key)
        with pytest.raises(UserError, match="runs none"):  # No key of the robot's vouches for it.
            load_model(path, inspect, Trust(folder=folder))
    assert not opened and not mark.exists()
    for path in paths:
        assert load_model(path, inspect, replace(keys, folder=folder)).task.head.classes == 3
    assert opened and mark.exists()


def test_no_weights_escape_the_hash(folder):
    graph, trust = tiny_yolox(folder), Trust(folder=folder)
    model = load_model(manifest(graph), trust=trust)
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="weights")
    with pytest.raises(UserError, match="changed while it was loading"):
        model.read_graph()
    assert load_model(manifest(graph)).task.head.classes == 3
    assert "other files" in refusal(manifest(graph), trust)


def test_mistakes_with_keys_are_named(folder, key, capsys):
    def fails(*words):
        assert main(["sign", *map(str, words)]) == 2
        return capsys.readouterr().err

    path, secret = manifest(graph := tiny_yolox(folder)), key.read_bytes()
    assert key.stat().st_mode & 0o077 == 0
    assert "exists" in fails("--new-key", key) and key.read_bytes() == secret
    assert "private key" in fails(path, "--key", f"{key}.pub")
    assert "not a manifest" in fails(graph, "--key", key)
    assert "nothing to sign" in fails("--key", key)
    assert "public key" in refusal(signed(path, key), Trust((key,)))
    assert "Correct `sha256`" in fails(manifest(graph, sha256="a" * 64), "--key", key)
