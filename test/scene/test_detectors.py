"""Several models in one scene: detectors, masks and metric depth, and each class's speed limit."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from amr_trt.core.errors import UserError
from amr_trt.core.health import Fault
from amr_trt.core.instances import InstanceMasks
from amr_trt.core.results import DepthMap, Detections, Selection
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.events import Outputs
from amr_trt.scene.perceiver import Perceiver
from support.rig import CAMERA, Rig
from support.scenes import Camera, Thing, forklift, pallet

MODELS = {"people": ("person",), "trucks": ("pallet", "forklift")}
BOTH = {"object_models": (*MODELS,), "class_ranges_m": ("forklift=2:6",)}


@pytest.mark.parametrize(
    ("slow", "settings"),
    [("people", {}), ("trucks", {"depth": True}), ("trucks", {"odom_frame": ""})],
)
def test_each_detectors_finds_stay_marked_between_its_results(slow, settings):
    rig = Rig(models=MODELS, **BOTH, **settings)
    rig.things = [Thing(5, 1.5), forklift(5.2, -0.3)]
    for count in range(24):
        rig.silent = {slow} if count % 4 else set()
        rig.step()
        assert count < 1 or all(rig.marks_at(thing, 0.3) for thing in rig.things)
    percent, cause = rig.perceiver.speed_explained("")
    assert percent == pytest.approx(57.5, abs=7) and cause == "object"
    rig.things, rig.silent = [], set()
    assert len(rig.marks()) > 2 * len(rig.run(1.5).obstacles.points_m)


@pytest.mark.parametrize("dead", MODELS)
def test_a_silent_detector_is_no_empty_scene(dead):
    rig = Rig(models=MODELS, **BOTH)
    for _ in range(2):  # From the start, and later.
        rig.silent = {dead}
        outputs = rig.run(1.2)
        assert outputs.obstacles is None and rig.perceiver.speed_explained("") == (15, "stale")
        problem = rig.perceiver.sight("")
        assert problem.fault is Fault.NO_RESULTS and f"`{dead}`" in problem.reason
        rig.silent = set()
        assert rig.run(4).obstacles and rig.perceiver.sight("") is True
        assert rig.perceiver.speed_percent("") == 100


def test_a_late_result_is_marked_where_it_was_seen():
    rig = Rig(models=MODELS, **BOTH)
    rig.run(0.3)
    rig.things, rig.stamp_ns = [Thing(4, 0, "pallet", 0.4, 0.8)], rig.stamp_ns + 1
    late = rig.events()[1]
    rig.silent = {"trucks"}
    rig.run(0.2, 1.5, 1.0)
    (outputs,) = rig.perceiver.observe(late)
    assert outputs.obstacles is None and not outputs.problems
    rig.run(0.1, 1.5, 1.0)
    assert 0 < rig.marks_at(rig.things[0], 0.25) == len(rig.marks())


def test_labels_are_checked_across_the_detectors():
    scene = CAMERA.scene((*MODELS,), speed_limit=True, **BOTH)

    def check(name, *labels, classes=None):
        model = SimpleNamespace(labels=labels, task=SimpleNamespace(has_boxes=True))
        scene.check(name, {name: (model, Selection(classes=classes))})

    check("people", "person")
    check("trucks", "forklift", "person")
    check("people", "dog")  # The other one has people too.
    with pytest.raises(UserError, match="`class_ranges_m` has `forklift`, which none"):
        check("trucks", "pallet")
    with pytest.raises(UserError, match="`classes` leaves out `forklift`"):
        check("trucks", "pallet", "forklift", classes=frozenset({0}))
    with pytest.raises(UserError, match="`object_models` is `truck`"):
        CAMERA.scene((*MODELS,), object_models=("truck",))


@pytest.mark.parametrize(
    "entry", ["forklift", "=1:2", "a=2:1", "a=1", "a=1:2:3", "a=nan:3", "b=1:3"]
)
def test_a_bad_class_range_is_refused(entry):
    with pytest.raises(UserError, match="`class_ranges_m` has"):
        SceneConfig(class_ranges_m=("b = 1, 2", entry))


@pytest.mark.parametrize(
    ("yaw_deg", "way", "settings", "slowed"),
    [
        (180, (0.07, 0), {}, False),
        (180, (0.07, 0), {"ignore_rear_when_forward": False}, True),
        (180, (0.07, 0), {"odom_frame": ""}, True),
        (180, (0, 0), {}, True),
        (180, (-0.1, 0), {}, True),
        (180, (0.07, 0.15), {}, True),
        (90, (0.07, 0), {}, True),
    ],
)
def test_a_rear_camera_is_excused_only_while_driving_straight_ahead(yaw_deg, way, settings, slowed):
    camera = replace(CAMERA, rpy_deg=(0, 15, yaw_deg))
    rig = Rig(camera=camera, **{"ignore_rear_when_forward": True} | settings)
    rig.things = [Thing(-2, 0), Thing(0.2, 2)]
    assert (rig.run(1.5, *way).speed_percent < 100) == slowed
    rig.has_odometry = False
    rig.run(0.5, *way)
    assert rig.perceiver.speed_percent("") < 60


def sharing(rig, other):
    perceiver = Perceiver({each.name: each.setup for each in (rig, other)}, lambda: rig.now_s)
    rig.restart(perceiver)
    other.restart(perceiver)


def test_a_camera_does_not_clear_what_its_detector_cannot_name():
    knows, other = Rig(name="a", models={"": ("person", "forklift")}), Rig(name="b")
    sharing(knows, other)
    knows.things = other.things = [forklift(5, 0)]
    knows.run(0.5)
    other.stamp_ns = knows.stamp_ns
    other.run(2)
    assert [body.label for body in other.perceiver.scene("b").memory.bodies.all] == ["forklift"]


def with_masks(shot):
    result = shot.boxes()
    found = result.detections
    crops = [
        shot.shown[y1:y2, x1:x2] == number for number, (x1, y1, x2, y2, *_) in shot.detected.items()
    ]
    starts = np.cumsum([0, *(crop.size for crop in crops)])
    patches = np.int32(
        [(start, *crop.shape[::-1]) for start, crop in zip(starts, crops, strict=False)]
    )
    logits = np.concatenate([np.int16(crop.ravel()) * 2 - 1 for crop in crops])
    found.instances = InstanceMasks(logits, patches, found.boxes.copy(), shot.shown.shape[::-1])
    return result


@pytest.mark.parametrize("roll_deg", [0, 90, 180, 270])
def test_a_mask_finds_the_corner_that_is_nearest(roll_deg):
    camera, errors = Camera(rpy_deg=(roll_deg, 15, 0)), []
    for yaw in (0.4, 0.6, 0.8):
        thing = pallet(3.5 * np.cos(yaw + 0.2), 3.5 * np.sin(yaw + 0.2))
        shot = camera.render([thing], (0, 0, yaw))
        ranges_m = [
            shot.through(camera.scene(detections_3d=True), result).objects.ranges_m[0]
            for result in (shot.boxes(), with_masks(shot))
        ]
        errors.append(np.abs(ranges_m - thing.range_from(*camera.position(shot.pose)[:2])))
    by_box, by_mask = np.max(errors, 0)
    assert by_mask < min(0.04, by_box / 2)


def test_a_mask_keeps_depth_off_what_stands_before_the_object():
    shot = CAMERA.render([Thing(4.2, 0, width_m=0.8), Thing(2.2, 0, None, 0.22, 2)])
    by_box, by_mask = (
        shot.through(CAMERA.scene(detections_3d=True, depth=True), result).objects.ranges_m[0]
        for result in (shot.boxes(), with_masks(shot))
    )
    assert by_box < 2 and by_mask == pytest.approx(3.65, abs=0.1)


def guess_depth(rig):
    """A step in which a depth model gives the rendered depth."""
    rig.silent = {"depth"}
    rig.step()
    result = rig.camera.render([], stamp_ns=rig.stamp_ns).boxes("depth")
    values = rig.camera.render(rig.things, rig.pose).depth("32FC1").values
    found = Detections.without_boxes()
    found.depth = DepthMap(values, True)
    result = replace(result, camera=rig.name, detections=found)
    outputs = rig.perceiver.observe(rig.perceiver.sighting(result, Selection(), rig.now_s))
    (rig.outputs,) = (each for each in (*rig.all, *outputs) if isinstance(each, Outputs))
    return rig.outputs


def test_a_depth_model_places_marks_and_withdraws_only_its_own():
    models = {"depth": (), "boxes": ("person",)}
    rig = Rig(name="a", models=models, depth_model="depth", detections_3d=True)
    measured, box = Rig(name="b", depth=True), Thing(3, 0.8, None, 0.4, 0.4, 0.4)
    sharing(rig, measured)
    rig.things = measured.things = [wall := Thing(8, 0, None, 30, 9, 1), box, Thing(3, -0.8)]
    measured.run(0.3)
    rig.stamp_ns = measured.stamp_ns
    assert guess_depth(rig).objects.sources == ["depth"] and rig.marks_at(box)
    theirs, rig.things = rig.perceiver.scene("b").memory.marks.copy(), [wall]
    for _ in range(3):
        guess_depth(rig)
    assert not len(rig.marks()) and len(theirs)
    assert np.array_equal(theirs, rig.perceiver.scene("b").memory.marks)
    rig.spoil_picture = np.zeros_like  # The model finds a floor in that too.
    assert guess_depth(rig).obstacles is None
    rig.spoil_picture = lambda picture: picture
    rig.run(1.2)
    assert "`depth`" in rig.perceiver.sight("a").reason and rig.outputs.obstacles is None
