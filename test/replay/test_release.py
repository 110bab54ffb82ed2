"""What labels decide, what `eval` measures, and the data sets that a replay writes."""

import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from amr_trt.core.results import Named
from amr_trt.replay.accuracy import MaskFolder
from amr_trt.replay.dataset import _merged
from replay import drives
from support.bags import image_entries, write_bag
from support.detector import square_detector, squares
from support.models import manifest


@pytest.fixture
def labelled(replays):
    """The squares are crates, unless the test changes `names`."""

    def start(names=("crate", "person")):
        onnx = replays.model.replace(".yaml", ".onnx")
        manifest(onnx, labels=list(names))
        labels = replays.folder / "labels.json"
        labels.write_text(labels.read_text().replace("person", names[0]))
        replays.golden()
        return "--labels", labels

    return start


def evaluate(replays, *flags, model=None):
    flags = "--model", model or replays.model, "--backend", "cpu", "--json", *flags
    code, printed, errors = replays.command("eval", *flags)
    return json.loads(printed) if code == 0 else errors


def test_a_better_model_passes_and_a_worse_one_fails(replays, labelled):
    labels = labelled()
    replays.edit_golden(lambda lines: [line["detections"].pop() for line in lines])
    assert replays.against()[0] == 1
    code, verdict = replays.against(*labels)
    sides = verdict["accuracy"]["boxes"]
    assert code == 0 and (sides["golden"]["recall"], sides["now"]["recall"]) == (75, 100)
    assert "so this run is better" in (replays.folder / "new/report.html").read_text()

    code, verdict = replays.against(*labels, "--score", 0.985)
    assert code == 1 and verdict["reasons"][0].startswith("It is worse: mAP fell from 75")


def test_a_better_model_may_lose_a_phantom_but_no_labelled_person(replays, labelled):
    labels = labelled(("person", "crate"))
    ghost = {"label": "person", "score": 0.99, "box": [1, 1, 30, 60]}

    def worsen(lines):
        for line in lines[1:]:
            line["detections"][1:] = [ghost]

    replays.edit_golden(worsen)
    assert replays.against(*labels)[0] == 0
    picture = cv2.imread(str(file := replays.pictures / "0.png"))
    x, y, *_ = json.loads(labels[1].read_text())["annotations"][0]["bbox"]
    picture[y : y + 8, x : x + 8] = 0
    cv2.imwrite(str(file), picture)
    other = square_detector(replays.folder, "other", gain=2)
    code, verdict = replays.against(*labels, "--sure-score", 1, "--model", other, "--iou", 0.6)
    (reason,) = verdict["reasons"]
    assert code == 1 and reason.startswith("People are lost: 1 of the 15 labelled ones")
    assert verdict["causes"][0].startswith("The model changed: it was squares")
    page = (replays.folder / "new/report.html").read_text()
    assert page.index("People are lost") < page.index("Likely cause")
    assert page.split("<figcaption>")[1].startswith("<b>Frame 1</b>, 0.png <span")


def test_a_box_that_fits_two_labelled_people_keeps_both(replays, labelled):
    _, path = labelled(("person", "crate"))
    labels = json.loads(path.read_text())
    x, y, *_ = (first := labels["annotations"][0])["bbox"]
    labels["annotations"].append({**first, "bbox": [x + 2, y, 8, 8]})
    path.write_text(json.dumps(labels))
    twin = {"label": "person", "score": 0.9, "box": [x + 2, y, x + 10, y + 8]}
    replays.edit_golden(lambda lines: lines[0]["detections"].append(twin))
    assert replays.against("--labels", path, "--max-accuracy-drop", 5)[0] == 0


def test_what_the_labels_do_not_cover_may_not_be_lost(replays, labelled):
    labels = labelled()
    person = {"label": "person", "score": 0.5, "box": [1, 1, 30, 60]}
    replays.edit_golden(lambda lines: lines[3]["detections"].append(person))
    assert "where there are no labels" in replays.against(*labels)[1]["reasons"][0]
    video = write_bag(replays.folder / "bag", image_entries([squares((1, 1))]))
    (replays.folder / "images").symlink_to(replays.pictures)
    assert "labels no frame" in replays("other", *labels, input=video)[1]


def test_eval_gives_each_class_its_figures_at_a_threshold(replays):
    path, plot = replays.folder / "labels.json", replays.folder / "plot.png"
    labels = json.loads(path.read_text())
    labels["categories"].append({"id": 2, "name": "crate $"})
    for entry in labels["annotations"][::4]:
        entry["category_id"] = 2
    path.write_text(json.dumps(labels))
    figures = evaluate(replays, "--labels", path, "--out", plot)
    person, crate = figures["classes"].values()
    assert (person["precision"], person["recall"], person["false"]) == (75, 100, 12)
    assert (crate["AP"], crate["recall"], crate["precision"]) == (0, 0, None)
    assert figures["mAP"] == pytest.approx(person["AP"] / 2, abs=0.01)
    assert cv2.imread(str(plot)).std() > 10
    assert "exists already" in evaluate(replays, "--labels", path, "--out", plot)
    for flags in (("--threshold", 0.999), ("--class-scores", "person=0.999")):
        strict = evaluate(replays, "--labels", path, *flags)
        assert strict["recall"] == 0 and strict["mAP"] == figures["mAP"]


def test_masks_are_scored_by_eval_and_decide_a_replay(drive):
    folder, picture = drive.folder / "site", np.zeros((128, 160, 3), np.uint8)
    picture[64:, :120, 1] = picture[64:, 120:, 0] = 255  # Floor, and a pallet on it.
    for name, pixels in (("images", picture), ("masks", picture[..., 1])):
        (folder / name).mkdir(parents=True)
        cv2.imwrite(str(folder / name / "a.png"), pixels)
    blind = drives.floor_model(drive.folder, "blind", blue_is_floor=True)
    floor = evaluate(drive, "--labels", folder, model=blind)["classes"]["floor"]
    assert (floor["IoU"], floor["precision"], floor["recall"]) == (75, 75, 100)
    assert "these are masks" in evaluate(drive, "--labels", folder)

    (yolo := drive.folder / "yolo/labels").mkdir(parents=True)
    shutil.copytree(folder / "images", yolo.with_name("images"))
    (yolo / "a.txt").write_text("0 0 0.5 0.75 0.5 0.75 1 0 1")
    (yolo / "classes.txt").write_text("Floor")
    assert evaluate(drive, "--labels", yolo.parent, model=drive.floor)["mIoU"] == 100

    drive.pictures, labels = folder / "images", ("--labels", folder / "masks")
    drive.golden("--model", blind)
    assert drive.against("--model", drive.floor)[0] == 1
    assert drive.against("--model", drive.floor, *labels, "--update")[1]["reasons"] == []
    assert (
        "mIoU fell from 100.0 to 75.0" in drive.against("--model", blind, *labels)[1]["reasons"][0]
    )


@pytest.mark.parametrize(("form", "rotation"), [("yolo", 0), ("coco", 90), ("coco", 180)])
def test_a_data_set_has_each_view_once_and_labels_its_bag(replays, form, rotation):
    views = [cv2.imread(str(replays.pictures / f"{n}.png")) for n in (0, 1, 2, 3, 4, 0)]
    noise = np.random.default_rng(0).integers(0, 3, (3, 64, 64, 3), np.uint8)
    frames = [cv2.add(view, each) for view in views for each in noise]
    bag, folder = write_bag(replays.folder / "bag", image_entries(frames)), replays.folder / "set"
    flags = "--rotation", rotation, "--dataset", folder, "--dataset-format", form
    assert replays("golden", *flags, input=bag)[1]["dataset"]["pictures"] == 5
    assert "Model-labelled by squares" in (folder / "README.txt").read_text()
    figures = evaluate(replays, "--labels", folder)
    assert (figures["mAP"], figures["images"]) == (100, 1 if form == "yolo" else 5)
    verdict = replays.against("--rotation", rotation, "--labels", folder, input=bag)[1]
    assert verdict["accuracy"]["boxes"]["now"]["mAP"] == 100 and verdict["accuracy"]["frames"] == 5


def test_in_a_still_view_an_object_that_has_moved_is_new(replays):
    frames = [squares((1, 1))] * 12 + [squares((5, 5))] * 3
    bag = write_bag(replays.folder / "bag", image_entries(frames))
    figures = replays("out", "--dataset", replays.folder / "set", input=bag)[1]["dataset"]
    assert figures == {"frames": 15, "pictures": 2, "boxes": 2}


def test_corrected_labels_are_never_replaced(replays):
    flags = "--dataset", (folder := replays.folder / "set")
    assert replays("first", *flags)[0] == 0
    assert "`--overwrite`" in replays("second", *flags)[1]
    assert replays("second", *flags, "--overwrite", "--stride", 6)[0] == 0
    assert len(list(folder.rglob("*.jpg"))) == 2
    notice = (folder / "README.txt").read_text()
    for notes in (f"{notice}Checked on Monday.", f"Checked on Monday. {notice}"):
        (folder / "README.txt").write_text(notes)
        assert "never replaced" in replays("third", *flags, "--overwrite")[1]
    (folder / "README.txt").write_text(notice)
    (file := folder / "labels/train/0.txt").write_text("1 0.5 0.5 0.1 0.1\n")
    assert "never replaced" in replays("third", *flags, "--overwrite")[1]
    assert file.read_text().startswith("1 0.5") and not (replays.folder / "third").exists()


def test_a_mask_is_read_as_an_editor_shows_it(tmp_path):
    truth = np.array([[0, 255, 255]], np.uint8)
    cv2.imwrite(str(picture := tmp_path / "picture.png"), truth)
    (white_first := Image.fromarray(np.uint8(truth == 0))).putpalette([255] * 3 + [0] * 3)
    for mask in (white_first, Image.fromarray(np.dstack([truth | 255] * 3 + [truth]))):
        mask.save(path := tmp_path / "mask.png")
        assert (MaskFolder({picture: path}, True).mask(0, ("other", "floor")) == truth).all()


def test_a_masked_data_set_shows_and_labels_nobody(drive):
    folder = drive.folder / "set"
    assert drive("out", "--dataset", folder, "--mask-people")[1]["dataset"]["boxes"] > 0
    assert (folder / "data.yaml").read_text().endswith("names:\n  0: pallet\n")
    for file in folder.rglob("*.jpg"):
        blue, green, red = cv2.split(cv2.imread(str(file)).astype(int))
        assert (red - np.maximum(blue, green)).max() < 60


def test_an_object_has_one_box_in_a_data_set():
    a, b = [0, 0, 10, 10], [1, 0, 11, 10]
    first = [Named("cart", 0.9, a), Named("cart", 0.8, b), Named("pallet", 0.7, a)]
    second = [Named("cart", 0.9, [2, 0, 12, 10]), Named("box", 0.9, [2, 2, 9, 9])]
    assert _merged([first, second]) == [*first[:2], second[1]]
