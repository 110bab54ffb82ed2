import json
import re
from base64 import b64decode
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest

from replay import drives
from support.bags import image_entries, write_bag
from support.models import manifest

MARKUP = '<img src=x onerror="document.title=1">&amp;</text>]]>{{ 7 * 7 }}'


@pytest.fixture
def failed(replays):
    """Every object is relabelled, and one is missing, in a picture whose name is markup too."""
    (replays.pictures / "0.png").rename(replays.pictures / "<b>\x01ü.png")
    replays.golden()
    lost = {"label": "forklift", "score": 0.9, "box": [2, 4, 32, 44]}
    replays.edit_golden(lambda lines: lines[-1]["detections"].append(lost))
    replays.edit_golden(lambda lines: lines[-1]["detections"][0].update(score=1))
    model = manifest(replays.model.replace(".yaml", ".onnx"), labels=[MARKUP, "crate"])
    assert replays.against("--model", model, "--iou", 0.6)[0] == 1
    return replays.folder / "new"


def test_the_report_in_a_browser(page, failed):
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.set_content((failed / "report.html").read_text("utf-8"))
    assert not [url for url in requests if not url.startswith("data:")]
    assert not errors and page.title().startswith("Failed")

    parts = page.locator("body > *").all()
    names = [part.get_attribute("id") for part in parts]
    assert names == ["verdict", "frames", "timeline", "classes", "latency", "differences"]
    assert parts[0].bounding_box()["y"] < 40 and "forklift" in parts[0].inner_text()
    assert MARKUP in parts[0].inner_text() and MARKUP in parts[3].inner_text()
    assert page.locator("img, script").count() == 0

    worst = page.locator("figure").first
    assert "<b>" in worst.locator("figcaption").inner_text()
    decode = "async element => (await createImageBitmap(element)).width"
    assert worst.locator("image").evaluate(decode) == 64
    for side, picture in ((".old-boxes", "image"), (".now-boxes", "use")):
        frame, box = (
            worst.locator(f"{side} {s}").bounding_box() for s in (picture, ".missing path")
        )
        drawn = [box["x"] - frame["x"], box["y"] - frame["y"], box["width"], box["height"]]
        assert [64 * d / frame["width"] for d in drawn] == pytest.approx([2, 4, 30, 40], abs=2)
    assert MARKUP in worst.locator(".now-boxes text").first.text_content()

    assert page.locator("#timeline rect.relabelled").count() == 12
    assert page.locator("#timeline rect.missing").count() == 1
    row = page.locator("#classes tr", has_text="forklift").locator("td").all_inner_texts()
    assert row[:3] == ["1", "0", "1"]
    assert "p99" in parts[4].inner_text() and "settings.iou\t0.65\t0.6" in parts[5].inner_text()
    page.get_by_text("All settings").click()
    assert "ONNX Runtime" in parts[5].inner_text()

    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_junit(failed, replays):
    suite = ElementTree.parse(failed / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("1", "1")
    assert MARKUP in suite.find("testcase/failure").text
    uncompared = ElementTree.parse(replays.folder / "golden/junit.xml")
    assert uncompared.find(".//testcase/skipped") is not None


def test_one_event_does_not_fill_the_worst_frames(replays):
    pictures = [cv2.imread(str(replays.pictures / "0.png"))] * 40
    replays.golden(input=(bag := write_bag(replays.folder / "bag", image_entries(pictures))))

    def add_losses(lines):
        for number, score in {**dict.fromkeys(range(8), 0.8), 4: 0.9, 30: 0.5}.items():
            lines[number]["detections"].append({"label": "a", "score": score, "box": [0, 0, 9, 9]})

    replays.edit_golden(add_losses)
    replays.against(input=bag)
    page = (replays.folder / "new/report.html").read_text("utf-8")
    assert re.findall("<figcaption><b>(.*?)</b>", page) == ["Frame 5 (+0.4 s)", "Frame 31 (+3.0 s)"]


def test_the_scene_in_a_browser(page, drive):
    heads = {"output": [MARKUP, "floor"]}
    manifest(drive.floor.replace(".yaml", ".onnx"), family="segmentation", heads=heads)
    drive.golden(*drive.all)
    page.set_content((drive.folder / "golden/report.html").read_text("utf-8"))
    assert "2 tracks" in page.inner_text("#scene") and page.locator("#scene img").count() == 2
    assert page.locator("#scene .chart").count() == 3

    blind = drives.floor_model(drive.folder, "blind", blue_is_floor=True)
    assert drive.against(*drive.all, "--floor-model", blind)[0] == 1
    page.set_content((drive.folder / "new/report.html").read_text("utf-8"))
    assert page.locator("section").first.get_attribute("id") == "scene"
    failed = page.locator("#scene tr", has_text="failed").locator("th").all_inner_texts()
    assert [name.split()[1] for name in failed] == ["mask", "space"]
    assert f"mostly from {MARKUP} to" in page.inner_text("#scene")

    def orange(side):
        source = page.get_by_alt_text(f"{side}: from above").first.get_attribute("src")
        plan = cv2.imdecode(np.frombuffer(b64decode(source.split(",")[1]), np.uint8), 1)
        return np.count_nonzero(np.abs(plan - np.array([32, 176, 255])).max(2) < 50)

    assert orange("Golden") > 1.5 * orange("Now") > 0
    assert all(page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)"))
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_labels_do_not_overprint(page, replays):
    replays.golden("--rotation", 0, input=(file := replays.pictures / "0.png"))
    crowd = [
        {"label": label, "score": 0.9, "box": [x, y, x + 9, y + 14]}
        for label, x, y in zip(
            ["person", "人人人", "W" * 9] * 8, [2, 30, 52] * 8, range(0, 48, 2), strict=True
        )
    ]
    replays.edit_golden(lambda lines: lines[0]["detections"].extend(crowd))
    replays.against(input=file)
    page.set_content((replays.folder / "new/report.html").read_text("utf-8"))
    assert page.locator("#verdict p").nth(1).inner_text().startswith("People are lost: 8 of")
    texts = page.locator(".old-boxes text")
    boxes = np.array(
        texts.evaluate_all(
            "all => all.map(t => Object.values(t.getBoundingClientRect().toJSON()).slice(0, 4))"
        )
    )
    low, high = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
    crossing = (low[:, None] < high).all(2) & (low < high[:, None]).all(2)
    assert crossing.sum() == len(boxes) > 12


def test_a_run_with_no_golden_one_shows_frames_from_all_over(page, replays):
    dark, bright = np.zeros((64, 64, 3), np.uint8), cv2.imread(str(replays.pictures / "0.png"))
    pictures = [bright if number in (2, 22) else dark for number in range(24)]
    replays.golden(input=write_bag(replays.folder / "bag", image_entries(pictures)))
    page.set_content((replays.folder / "golden/report.html").read_text("utf-8"))
    numbers = [int(text.split()[1]) for text in page.locator("#samples b").all_inner_texts()]
    assert [(number - 1) // 4 for number in numbers] == [*range(6)] and {3, 23} <= {*numbers}
    assert all(page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)"))


def test_a_suites_index_leads_to_the_reports(page, replays):
    replays.golden()
    names = {"good": {}, "gone": {"bag": "gone"}, "<i>#1 100%": {"classes": ["crate"]}}
    bags = [{"name": n, "bag": "pictures", "golden": "golden", **own} for n, own in names.items()]
    suite = {"version": 1, "defaults": {"model": "squares.yaml", "backend": "cpu"}, "bags": bags}
    (file := replays.folder / "suite.yaml").write_text(json.dumps(suite))
    assert replays.command("suite", file, "--out", replays.folder / "out")[0] == 1
    page.goto((replays.folder / "out/index.html").as_uri())
    assert page.inner_text("h1") == "2 of 3 failed"
    assert page.locator("h2").all_inner_texts() == [*names][::-1]
    assert page.locator("a").count() == 2
    page.locator("a").first.click()
    assert "People are lost: 48 of 48" in page.inner_text("#verdict")
