import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from amr_trt.core.errors import UserError
from amr_trt.model.description import EngineFacts
from amr_trt.model.families import FAMILIES
from amr_trt.model.load import load_model
from amr_trt.tasks.boxes.head import flaw
from support.layouts import BY_NAME, GRID, HEIGHT, LAYOUTS, NAMES, WIDTH, ultralytics
from support.models import constant_model, kernel_sources, manifest

CELLS = len(GRID)


@pytest.fixture
def export(tmp_path):
    def export(*shape, metadata=None, last=None):
        nodes = {
            None: [],
            "Mul": [helper.make_node("Mul", ["zero", "zero"], ["end"])],
            "TopK": [helper.make_node("TopK", ["zero", "k"], ["end", "where"])],
            "GridSample": [helper.make_node("GridSample", ["images", "images"], ["end"])],
        }[last]
        path, outputs = tmp_path / "model.onnx", {"output0": np.zeros((1, *shape))}
        return constant_model(path, outputs, (1, 3, HEIGHT, WIDTH), nodes, metadata=metadata)

    return export


def test_every_family_has_a_layout_here():
    assert {layout.family for layout in LAYOUTS} == set(FAMILIES)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_layout_is_found_or_asked_for_and_stays_within_its_tensors(tmp_path, layout):
    if layout.needs_manifest:
        with pytest.raises(UserError, match=f"Say which it is.*{layout.family} has"):
            load_model(layout.export(tmp_path))
    model = layout.load(tmp_path)
    assert model.family == layout.family and flaw(model.task.head, model.outputs) is None
    assert list(model.labels) == NAMES or layout.name.startswith("yolox")
    # A tool that rewrites the graph may drop the metadata, and keeps only what a manifest holds.
    bare = layout.export(tmp_path, metadata={})
    again = load_model(manifest(bare, family=model.family, labels=list(model.labels)))
    assert kernel_sources(again) == kernel_sources(model)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_its_kernels_compile_for_orin(tmp_path, layout):
    compiler = pytest.importorskip("amr_trt.backends.cuda.compiler", reason="needs cuda-bindings")
    source = kernel_sources(layout.load(tmp_path))[1]
    assert b"sm_87" in compiler.compile_cubin(source, "sm_87")


@pytest.mark.parametrize(
    ("layout", "named"),
    [("yolox_decoded", "yolox"), ("end_to_end", "yolov8"), ("rtdetr_selected", "rtdetr")],
)
def test_a_manifest_need_not_say_how_it_was_exported(tmp_path, layout, named):
    path = manifest(BY_NAME[layout].export(tmp_path), family=named)
    assert load_model(path).family == BY_NAME[layout].family


@pytest.mark.parametrize(
    ("layout", "named"),
    [
        ("yolox", "yolox_decoded"),
        ("yolox", "rtdetr"),
        ("yolov5", "yolox"),
        ("yolov8", "yolov5"),
        ("rtdetr_selected", "yolo_end_to_end"),
        ("end_to_end", "rtdetr"),
    ],
)
def test_a_wrong_family_is_refused_with_the_right_one(tmp_path, layout, named):
    with pytest.raises(UserError, match=f"does not fit.*could be {BY_NAME[layout].family}\\."):
        load_model(manifest(BY_NAME[layout].export(tmp_path), family=named))


@pytest.mark.parametrize(
    ("shape", "options", "choices"),
    [
        ((CELLS, 85), {"last": "Mul"}, "yolox has.*yolox_decoded has"),  # YOLOv6
        ((56, CELLS), {}, "yolov8 has"),  # 52 classes, or one with 17 key points
        ((300, 6), {}, "yolo_end_to_end has.*rtdetr_end_to_end has"),
        (
            (300, 6),
            {"last": "GridSample", "metadata": {"author": "Ultralytics", "names": str(NAMES)}},
            "yolo_end_to_end has.*rtdetr_end_to_end has",
        ),
    ],
)
def test_doubt_asks_for_the_family(export, shape, options, choices):
    with pytest.raises(UserError, match=f"`output0` 1x{shape[0]}x{shape[1]}.*`family`.*{choices}"):
        load_model(export(*shape, **options))


def test_two_scores_are_told_from_a_score_and_a_class(export):
    metadata = ultralytics("RTDETRDecoder", ["a", "b"])
    assert load_model(export(300, 6, metadata=metadata)).family == "rtdetr"
    assert load_model(export(300, 6, metadata=metadata, last="TopK")).family == "rtdetr_end_to_end"


@pytest.mark.parametrize("task", ["segment", "pose", "obb", "classify"])
def test_other_tasks_are_refused_whatever_the_manifest_says(export, task):
    path = export(44, CELLS, metadata=ultralytics(task=task))
    for name in (path, manifest(path, family="yolov8")):
        with pytest.raises(UserError, match=f"task `{task}`"):
            load_model(name)


def test_columns_beyond_the_named_classes_are_not_classes(export):
    with pytest.raises(UserError, match=r"No family fits.*1x56x126, for 1 named.*yolov8 has"):
        load_model(export(56, CELLS, metadata={"names": "{0: 'person'}"}))


def test_selected_boxes_need_their_classes_named(export):
    with pytest.raises(UserError, match="how many classes"):
        load_model(manifest(export(300, 6), family="yolo_end_to_end"))
    with pytest.raises(UserError, match="has 1 names, but the model has 40"):
        load_model(manifest(export(300, 6, metadata=ultralytics()), family="yolov8", labels=["a"]))


@pytest.mark.parametrize(
    "names", [str({1: "it's", 0: "é"}), json.dumps({0: "é", 1: "it's"}), str(["é", "it's"])]
)
def test_embedded_names_go_by_number_and_yield_to_a_manifest(export, names, caplog):
    path = export(6, CELLS, metadata={"names": names})
    assert load_model(path).labels == ("é", "it's")
    assert load_model(manifest(path, family="yolov8", labels=["é", "b"])).labels == ("é", "b")
    assert "`b` where the model says `it's`" in caplog.text


@pytest.mark.parametrize("names", ["{0: 'a', 2: 'b'}", "print('a')", "{0: 'a', 1: ''}", "[[", "7"])
def test_unreadable_names_are_reported(export, names, caplog):
    model = load_model(manifest(export(6, CELLS, metadata={"names": names}), family="yolov8"))
    assert model.labels == ("0", "1") and "unreadable" in caplog.text


def test_an_engine_hides_whether_yolox_decodes(tmp_path, caplog):
    engine = tmp_path / "model.engine"
    engine.write_bytes(b"a plan")
    facts = EngineFacts("images", (WIDTH, HEIGHT), {"output": (1, CELLS, 85)}, {})
    with pytest.raises(UserError, match=r"yolox has.*yolox_decoded has"):
        load_model(str(engine), lambda *_: facts)
    assert load_model(manifest(str(engine)), lambda *_: facts).task.head.grid is not None
    assert "yolox or yolox_decoded" in caplog.text
    assert (
        load_model(manifest(str(engine), family="yolox_decoded"), lambda *_: facts).task.head.grid
        is None
    )


def test_rtdetrs_own_export_gets_its_size_and_gives_floats(tmp_path):
    info, node = helper.make_tensor_value_info, helper.make_node
    constants = {"unit": np.ones((1, 5, 4), "f4"), "all": -np.arange(9, dtype="f4")[None]}
    constants["keep"] = np.ones(5, bool)
    graph = helper.make_graph(
        [
            node("Concat", ["orig_target_sizes"] * 2, ["twice"], axis=1),
            node("Cast", ["twice"], ["scale"], to=TensorProto.FLOAT),
            node("Constant", [], ["k"], value=numpy_helper.from_array(np.array([5]))),
            node("TopK", ["all", "k"], ["scores", "labels"]),
            node("Cast", ["labels"], ["read_again"], to=TensorProto.FLOAT),
            node("Mul", ["unit", "scale"], ["scaled"]),
            node("Compress", ["scaled", "keep"], ["boxes"], axis=1),  # No shape can be inferred.
        ],
        "rtdetr",
        [
            info("images", TensorProto.FLOAT, ("N", 3, HEIGHT, WIDTH)),
            info("orig_target_sizes", TensorProto.INT64, ("N", 2)),
        ],
        [
            info("labels", TensorProto.INT64, ("a", "b")),
            info("boxes", TensorProto.FLOAT, ("c", "d", "e")),
            info("scores", TensorProto.FLOAT, ("c", "d")),
        ],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    path = str(tmp_path / "model.onnx")
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 16)], ir_version=8), path
    )
    model = load_model(manifest(path, family="rtdetr", labels=NAMES))
    session = onnxruntime.InferenceSession(model.read_graph())
    labels, boxes, _ = session.run(None, {"images": np.zeros(model.tensors["images"], "f4")})
    assert labels.dtype == np.float32 and labels.tolist() == [[0, 1, 2, 3, 4]]
    assert boxes[0, 0].tolist() == [WIDTH, HEIGHT, WIDTH, HEIGHT]
