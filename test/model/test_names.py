"""A class keeps its name: the order of `labels`, and the manifest beside a bare file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from amr_trt.core.errors import UserError
from amr_trt.core.files import sha256_of
from amr_trt.model.detr.config import class_names
from amr_trt.model.labels import COCO80
from amr_trt.model.load import load_model
from support.models import constant_model, manifest, tiny_yolox

OWN = ["person", "fork lift", "pallet"]
NUMBERED = ("0", "1", "2")


def named(folder, names=OWN):
    return tiny_yolox(folder, classes=len(names), metadata={"names": str(dict(enumerate(names)))})


def beside(graph, name, **keys):
    return Path(manifest(graph, **{"source": "tiny.onnx", **keys})).rename(
        Path(graph).parent / name
    )


@pytest.mark.parametrize(
    "labels",
    [
        sorted(OWN),
        ["person", "pallet", "fork lift"],
        ["worker", "truck", "Person"],
        ["Fork_Lift", "worker", "load"],
        ["background", "person", "forklift"],
        ["person", "person", "fork-lift"],
    ],
)
def test_a_name_that_moves_is_refused(tmp_path, labels):
    with pytest.raises(UserError, match=r"another order.*person, fork lift, pallet"):
        load_model(manifest(named(tmp_path), labels=labels))


@pytest.mark.parametrize(
    "labels",
    [
        ["worker", "truck", "load"],
        ["Person", "forklift", "pallet"],
        ["person", "person", "パレット"],
    ],
)
def test_renaming_and_merging_are_allowed(tmp_path, labels):
    assert load_model(manifest(named(tmp_path), labels=labels)).labels == tuple(labels)


def test_a_named_set_and_a_head_are_held_to_the_order_too(tmp_path):
    with pytest.raises(UserError, match="`airplane` and would be called `person`"):
        load_model(manifest(named(tmp_path, sorted(COCO80)), labels="coco80"))
    outputs, metadata = {"ids": np.zeros((1, 4, 4))}, {"names": str(OWN)}
    graph = constant_model(tmp_path / "map.onnx", outputs, metadata=metadata)
    assert load_model(manifest(graph, family="segmentation", heads={"ids": OWN})).task.mask_labels
    with pytest.raises(UserError, match=r"`heads\.ids` is in another order"):
        load_model(manifest(graph, family="segmentation", heads={"ids": OWN[::-1]}))


def test_a_checkpoints_names_go_by_number(tmp_path):
    names = {str(number): name for number, name in enumerate(COCO80)}
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "detr", "id2label": names}, sort_keys=True))
    assert class_names(config) == COCO80


@pytest.mark.parametrize("name", ["tiny.yaml", "dock.yml", "DOCK.YAML"])
def test_a_bare_file_is_read_through_any_manifest_with_its_hash(tmp_path, name):
    graph = tiny_yolox(tmp_path)
    digest = sha256_of(Path(graph)).upper()
    keys = {"source": "hf://a/b@c/old.onnx", "sha256": digest, "preprocess": {"channels": "rgb"}}
    beside(graph, name, labels=OWN, **keys)
    (tmp_path / "links").mkdir()
    (link := tmp_path / "links/now.onnx").symlink_to(graph)
    for model in (load_model(graph), load_model(str(link))):
        assert (list(model.labels), model.picture.preprocess.channels) == (OWN, "rgb")
        assert not model.downloads


def test_manifests_must_agree(tmp_path):
    graph = tiny_yolox(tmp_path)
    shutil.copy(beside(graph, "a.yaml", labels=OWN), tmp_path / "copy.yaml")
    assert list(load_model(graph).labels) == OWN
    for keys in ({"labels": OWN[::-1]}, {"labels": OWN, "accuracy": {"passed": False}}):
        chosen = beside(graph, "b.yaml", **keys)
        with pytest.raises(UserError, match=r"a\.yaml and .*b\.yaml both have"):
            load_model(graph)
        assert list(load_model(str(chosen)).labels) == keys["labels"]


@pytest.mark.parametrize("fault", ["lables: [a]\n", "labels: [a\n", "labels: [a]\n"])
def test_a_faulty_manifest_is_not_passed_over(tmp_path, fault):
    path = beside(graph := tiny_yolox(tmp_path), "dock.yaml")
    path.write_text(path.read_text() + fault)
    with pytest.raises(UserError, match=r"dock\.yaml"):
        load_model(graph)


def test_other_files_are_passed_over(tmp_path, caplog):
    graph = tiny_yolox(tmp_path)
    digest = sha256_of(Path(graph))
    beside(graph, "stale.yaml", labels=OWN, sha256="a" * 64)
    beside(graph, "int8.yaml", labels=OWN, sha256="b" * 64, accuracy={"fp32_sha256": digest})
    (tmp_path / "registry.yaml").write_text(f"source: tiny.onnx\nsha256: {digest}\n")
    (tmp_path / "template.yaml").write_text("{{ tiny.onnx")
    (tmp_path / "folder.yaml").mkdir()
    assert load_model(graph).labels == NUMBERED
    assert "stale.yaml has another `sha256`" in caplog.text


@pytest.mark.parametrize("family", ["mine.py:Mine", "mine:Mine"])
def test_a_bare_file_runs_no_code(tmp_path, monkeypatch, family):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    beside(graph := tiny_yolox(tmp_path), "tiny.yaml", family=family, accuracy={"passed": True})
    with pytest.raises(UserError, match="only from a manifest that you name"):
        load_model(graph)
    assert not (tmp_path / "ran").exists()
