"""One set of labels in the layouts that tools export, which must all mean the same."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from amr_trt.core.errors import UserError
from amr_trt.replay.accuracy import Dataset

MODEL = ("pallet jack", "person")
TRUTH = [[("person", 20, 10, 60, 30)], [("pallet jack", 100, 50, 200, 100)], []]
A, B, NAMES = "0 0.2 0.2 0.2 0.2\n", "1 0.75 0.75 0.5 0.5\n", "person\npallet jack\n"
YAML = "names: [person, pallet jack]\n"
PICTURE = cv2.imencode(".png", np.zeros((100, 200, 3), np.uint8))[1].tobytes()


def pictures(folder):
    return {f"{folder}/{name}.png": PICTURE for name in ("a.1", "b", "c")}


def texts(folder, a=A, b=B):
    return {f"{folder}/a.1.txt": a, f"{folder}/b.txt": b}


def coco(name="{}", id=int, size=(200, 100), parent=(), box=([20, 10, 40, 20],), **first):
    names = [name.format(stem + ".png") for stem in ("a.1", "b", "c")]
    sides = dict(zip(("width", "height"), size, strict=True))
    return json.dumps(
        {
            "images": [{"id": id(n), "file_name": f, **sides} for n, f in enumerate(names)],
            "categories": [*parent, {"id": id(0), "name": "person"}, {"id": 1, "name": MODEL[0]}],
            "annotations": [
                {"id": 0, "image_id": 0, "category_id": 0, "bbox": box[0], **first},
                {"image_id": id(1), "category_id": id(1), "bbox": [100, 50, 100, 50]},
            ],
        }
    )


YOLO = {"classes.txt": NAMES, **pictures("images"), **texts("labels")}
SPLIT = {**pictures("images/val"), **texts("labels/val"), **pictures("images/train")}
SPLIT |= {**texts("labels/train", B, A)}
SPLIT["data.yaml"] = "path: /gone\ntrain: images/train\nval: images/val\n"
SPLIT["data.yaml"] += "names: {1: pallet jack, 0: person}"
ROBOFLOW = {**pictures("valid/images"), **texts("valid/labels"), "README.roboflow.txt": "Hello"}
ROBOFLOW["data.yaml"] = "train: ../train/images\nval: ../valid/images\n" + YAML
CVAT = {"obj.names": NAMES, "obj.data": "classes = 2", "train.txt": "data/obj_train_data/b.png"}
CVAT |= texts("obj_train_data")
LISTED = {"data.yaml": "path: .\ntrain: train.txt\n" + YAML, **pictures("images/train")}
LISTED |= texts("labels/train", A.strip() + " 17")
LISTED["train.txt"] = "".join(f"data/{name}\n" for name in pictures("images/train"))


def with_a(text):
    return {**YOLO, "labels/a.1.txt": text}, "labels", "images"


def with_coco(**changes):
    return {"l.json": coco(**changes), **pictures("images")}, "l.json", "images"


GOOD = {
    "Label Studio": ({**YOLO, "notes.json": "{}", "labels/c.txt": ""}, ".", None),
    "the set as the pictures": (YOLO, ".", "."),
    "classes.txt": (YOLO, "classes.txt", "images"),
    "labelImg": ({"p/classes.txt": NAMES, **pictures("p"), **texts("p")}, "p", "p"),
    "Ultralytics": (SPLIT, "data.yaml", None),
    "Ultralytics, as a folder": (SPLIT, ".", None),
    "Ultralytics, one split": (SPLIT, "data.yaml", "images/val"),
    "Ultralytics, its labels": (SPLIT, "labels/val", "images/val"),
    "Roboflow": (ROBOFLOW, "data.yaml", None),
    "Roboflow, one split": (ROBOFLOW, "valid", None),
    "CVAT": ({**CVAT, **pictures("obj_train_data")}, "obj.data", None),
    "CVAT without pictures": ({**CVAT, **pictures("mine")}, ".", "mine"),
    "CVAT, a list and tracks": (LISTED, "data.yaml", None),
    "Windows": with_a("\ufeff\r\n0.0\t2e-1 0.2  0.2 0.2 \r\n\r\n"),
    "a polygon": with_a("0 0.1 0.1 0.3 0.2 0.2 0.3"),
    "key points": (
        {**SPLIT, "labels/val/a.1.txt": A.strip() + " 0 0 0 1 1 2"}
        | {"data.yaml": SPLIT["data.yaml"] + "\nkpt_shape: [2, 3]"},
        "data.yaml",
        None,
    ),
    "other spellings": ({**YOLO, "classes.txt": "\ufeffPerson\r\npallet_jack\r\n\r\n"}, ".", None),
    "COCO": with_coco(),
    "ids as text": with_coco(id=str),
    "ids as floats": with_coco(id=float),
    "backslashes": with_coco(name="C:\\data\\images\\{}"),
    "an upload's path": with_coco(name="../../media/upload/1/{}", size=(None, None)),
    "a parent class": with_coco(parent=[{"id": 9, "name": "person"}, {"id": 8, "name": "set"}]),
    "numbers as text": with_coco(box=[["20", "10", "40.0", 20]], area=None, iscrowd=None),
    "only a polygon": with_coco(box=[[]], segmentation=[[20, 10, 60, 10, 40, 30]]),
    "CVAT's COCO": ({"annotations/i.json": "\ufeff" + coco(), **pictures("images/x")}, ".", None),
}
BAD = {
    "names its classes": ({**pictures("images"), **texts("labels")}, "labels", "images"),
    "name different classes": ({**YOLO, "data.yaml": "names: [b, a]"}, "labels", "images"),
    "class 1 has no name": ({**YOLO, "classes.txt": "a\n\nb"}, "labels", "images"),
    "has no labels for": ({**YOLO, "other/z.png": PICTURE}, "labels", "other"),
    "labels a picture that is not": ({**YOLO, "labels/d.txt": A}, "labels", "images"),
    "may label b.jpg or b.png": ({**YOLO, "images/b.jpg": PICTURE}, "labels", "images"),
    "label these pictures": ({**SPLIT, **pictures("mine")}, "labels", "mine"),
    "class 2, which has no name": with_a("2 0.2 0.2 0.2 0.2"),
    "from 0 to 1": with_a("0 40 20 40 20"),
    "a point for decimals": with_a("0 0,2 0,2 0,2 0,2"),
    "line 2": with_a(A + "0 0.2 0.2 0.2 0.2 0.93"),
    "Save it as UTF-8": with_a(A.encode("utf-16")),
    "the labels are for 400x200": with_coco(size=(400, 200)),
    "EXIF": with_coco(size=(100, 200)),
    "boxes outside": with_coco(size=(0, 0), box=[[300, 10, 40, 20]]),
    "repeats the id": with_coco(parent=[{"id": "0", "name": "set"}]),
    "which may be": ({"l.json": coco(), **pictures("x"), **pictures("y")}, "l.json", None),
    "Name one COCO file": ({"a.json": coco(), "b.json": coco()}, ".", None),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    (root := tmp_path / "own/parents/set").mkdir(parents=True)
    monkeypatch.chdir(root)

    def read(files, labels, images):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        dataset = Dataset(Path(labels), images and Path(images))
        assert len(list(dataset.frames())) == len(dataset.images)
        return dataset

    return read


def objects(dataset):
    return [
        [(MODEL[label], *map(round, box)) for box, label, _ in found]
        for found in dataset.truth(MODEL)
    ]


@pytest.mark.parametrize("layout", GOOD)
def test_every_layout_gives_the_same_objects(read, caplog, layout):
    assert objects(read(*GOOD[layout])) == TRUTH and not caplog.text


@pytest.mark.parametrize("cause", BAD)
def test_what_is_unclear_is_refused_with_its_cause(read, cause):
    with pytest.raises(UserError, match=cause):
        read(*BAD[cause])


def test_the_held_out_part_of_yolo_labels_can_be_read_again(read):
    part = json.dumps(read(SPLIT, "data.yaml", "images/val").subset([1, 2]))
    assert objects(read({"held_out.json": part}, "held_out.json", "images/val")) == TRUTH[1:]
