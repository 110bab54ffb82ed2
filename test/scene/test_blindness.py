"""Inputs that show nothing never read as a clear way, and a near wall is no blindness."""

from itertools import cycle

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from amr_trt.core.checks import Checks
from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.core.health import Fault
from amr_trt.core.image import Image
from amr_trt.core.results import Detections, Result, Selection
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.depth import Depth
from amr_trt.scene.events import Calibration, DepthImage
from amr_trt.scene.lens import CameraInfo
from amr_trt.scene.perceiver import CameraSetup, Perceiver
from amr_trt.scene.records import Transform
from support.rig import CAMERA, Rig
from support.scenes import LABELS, Camera, Thing

HALL = [Thing(9, 0, None, 30, 3, 1)]
RANDOM = np.random.default_rng(0)


def seeing(**settings):
    rig = Rig(**settings)
    rig.things = HALL
    assert rig.run(4).speed_percent == 100 and rig.perceiver.sight("") is True
    return rig


def fault_of(rig):
    outputs = rig.outputs
    assert outputs.obstacles is None and outputs.blindness.fault is rig.perceiver.sight("").fault
    return outputs.blindness.fault


def plain(colour):
    return lambda picture: np.uint8(RANDOM.normal(colour, 2, picture.shape).clip(0, 255))


def looping(count):
    """The first few, again and again."""
    kept = []

    def images():
        for number in cycle(range(count)):
            yield kept[number]

    again = images()
    return lambda pixels: (kept.append(pixels) if len(kept) < count else None, next(again))[1]


@pytest.mark.parametrize("depth", [False, True])
@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (plain((2, 2, 2)), Fault.COVERED),
        (plain((40, 70, 110)), Fault.FEATURELESS),
        (lambda picture: np.full_like(picture, 255), Fault.FEATURELESS),
        (lambda picture: RANDOM.integers(0, 256, picture.shape, np.uint8), Fault.GARBLED),
    ],
)
def test_a_picture_that_shows_nothing_gives_nothing_from_its_first_frame(spoil, fault, depth):
    rig = seeing(depth=depth)
    rig.spoil_picture = spoil
    assert rig.step().obstacles is None
    assert rig.run(1).speed_percent == 15 and fault_of(rig) is fault


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(("kind", "fault"), [("picture", Fault.FROZEN), ("depth", Fault.BAD_DEPTH)])
def test_a_frozen_or_looping_input_is_blind_as_soon_as_the_robot_moves(kind, fault, count):
    for speed_mps, seconds in ((0, 4.6), (0.5, 1.8)):
        rig = seeing(depth=True)
        setattr(rig, f"spoil_{kind}", looping(count))
        rig.run(seconds, speed_mps)
        assert fault_of(rig) is fault


@pytest.mark.parametrize(("age_s", "fault"), [(1.5, Fault.OLD_STAMPS), (-1.5, Fault.FUTURE_STAMPS)])
def test_one_frame_whose_stamp_is_off_gives_nothing(age_s, fault):
    rig = seeing()
    rig.step(frames=False)
    (sighting,) = rig.events()
    sighting.age_s = age_s
    (outputs,) = rig.perceiver.observe(sighting)
    assert outputs.obstacles is None and outputs.blindness.fault is fault


def test_depth_that_repeats_empties_nothing():
    rig = seeing(depth=True)
    rig.spoil_depth = old = looping(1)
    rig.step()
    rig.things, rig.spoil_depth = [box := Thing(2, 0, None, 0.5, 0.5), *HALL], lambda depth: depth
    rig.step()
    rig.spoil_depth = old
    assert rig.run(1).obstacles and rig.marks_at(box) > 5


def test_the_checks_can_be_turned_off():
    rig = seeing(depth=True, checks=Checks(covered_s=0, frozen_s=0))
    rig.spoil_picture, rig.spoil_depth = np.zeros_like, looping(1)
    assert rig.run(5, 0.2).obstacles and rig.perceiver.sight("") is True


@pytest.mark.parametrize("scale", [0.001, 0.01, 0.25, 0.5, 1.25, 2, 10, 39.37, 1000])
def test_depth_of_another_scale_is_named(scale):
    rig = seeing(depth=True)
    rig.spoil_depth = lambda depth: depth * scale
    rig.run(1)
    assert fault_of(rig) is Fault.BAD_SCALE


@pytest.mark.parametrize(
    ("height_m", "depth"), [(1000, False), (100, True), (3.28, True), (0.5, True)]
)
def test_a_height_of_another_scale_is_named(height_m, depth):
    rig = seeing(depth=depth)
    rig.perceiver.transforms.add(Camera(xyz_m=(0.2, 0, height_m)).mount)
    rig.run(1)
    assert fault_of(rig) is Fault.BAD_SCALE


def test_a_table_is_no_floor_of_another_scale():
    rig = Rig(depth=True)
    rig.things = [table := Thing(1.0, 0, None, 3, 0.7, 1.2), *HALL]
    assert rig.run(1).obstacles and rig.marks_at(table) > 50


def test_depth_with_no_floor_and_no_obstacle_is_blind():
    rig = seeing(depth=True)
    rig.spoil_depth = lambda depth: np.where(depth > 7, depth, 0)
    rig.run(1)
    assert fault_of(rig) is Fault.NO_VIEW
    rig.spoil_depth = lambda depth: np.where(RANDOM.random(depth.shape) < 0.05, depth, 0)
    rig.run(1)
    assert fault_of(rig) is Fault.BAD_DEPTH


def test_a_wall_explains_a_blank_picture_by_depth_and_then_by_memory_but_only_while_it_is_near():
    rig = Rig(depth=True)
    rig.things = [wall := Thing(2.1, 0, None, 5, 3, 0.2), *HALL]
    for speed_mps in [0.4] * 41 + [0] * 50:  # It ends nearer than depth can measure.
        assert rig.run(0.1, speed_mps).obstacles and rig.marks_at(wall) > 10
    assert rig.outputs.speed_percent == 15 and len(rig.outputs.obstacles.ray_ends_m) == 0
    rig.spoil_picture = plain((40, 70, 110))
    assert rig.run(1, -0.5).obstacles
    rig.run(4, -0.5)
    assert fault_of(rig) is Fault.FEATURELESS


def test_depth_explains_a_blank_picture_after_a_restart():
    rig = Rig(depth=True)
    rig.things = [Thing(0.8, 0, None, 5, 3, 0.2)]
    assert rig.run(1).obstacles and rig.perceiver.sight("") is True


def test_a_low_box_explains_no_taped_lens():
    rig = seeing(depth=True)
    rig.things = [Thing(2.2, 0, None, 3, 0.3, 0.4), *HALL]
    rig.run(3, 0.5)
    rig.spoil_picture = plain((40, 70, 110))
    rig.run(1)
    assert fault_of(rig) is Fault.FEATURELESS


def test_an_operators_word_lets_a_taped_camera_back_away_and_no_more():
    rig = seeing(robot_radius_m=0.3)
    assert not rig.perceiver.suppose_dock()
    rig.spoil_picture = plain((40, 70, 110))
    rig.run(1)
    assert rig.perceiver.suppose_dock() == [""]
    outputs = rig.run(1)
    assert np.hypot(*(rig.marks() - (0.4, 0)).T).min() < 0.06
    assert outputs.speed_percent == 15 and len(outputs.obstacles.ray_ends_m) == 0
    rig.run(4, -0.5)
    assert fault_of(rig) is Fault.FEATURELESS


def test_a_score_that_would_hide_every_person_is_refused():
    rig = seeing()
    check = rig.perceiver.check_score
    check("", "", 0.25, 0.7)
    with pytest.raises(UserError, match="would hide every person"):
        check("", "", 0.25, 0.99)
    result = CAMERA.render([Thing(3, 0)], stamp_ns=rig.stamp_ns + 1).boxes()
    result.detections.scores[:] = 0.62
    rig.perceiver.observe(rig.perceiver.sighting(result, Selection(), rig.now_s))
    check("", "", 0.25, 0.6)
    check("", "", 0.9, 0.7)
    with pytest.raises(UserError, match=r"below 0\.62"):
        check("", "", 0.25, 0.7)


def test_real_depth_raises_no_alarm_and_shows_no_drop(shared):
    """The poses know no floor, so they are levelled by the carpet in the first frame."""
    folder = shared / "rgbd"
    poses = np.loadtxt(folder / "pose.txt")
    up = Rotation.from_quat(poses[0, 3:]).apply([-0.044, -0.963, -0.266])
    level = Rotation.align_vectors([[0, 0, 1]], [up])[0]
    for number, pose in enumerate(poses, 1):
        config = SceneConfig(obstacles=True, depth=True, odom_frame="")
        perceiver = Perceiver({"": CameraSetup(config)}, lambda: 0.0)
        height_m = 1.43 + level.apply(pose[:3] - poses[0, :3])[2]
        turn = tuple((level * Rotation.from_quat(pose[3:])).as_quat())
        perceiver.transforms.add(Transform(config.base_frame, "camera", (0, 0, height_m), turn))
        frame = Frame(Image.from_array(cv2.imread(f"{folder}/color{number}.png")))
        result = Result(frame, "", "", LABELS, Detections.without_boxes(()))
        (outputs,) = perceiver.observe(
            Calibration("", CameraInfo(640, 480, (518, 0, 325.5, 0, 519, 253.5, 0, 0, 1))),
            DepthImage("", Depth(cv2.imread(f"{folder}/depth{number}.png", -1), 0)),
            perceiver.sighting(result, Selection(), 0),
        )
        assert not outputs.problems and len(outputs.obstacles.ray_ends_m) > 100
        assert not perceiver.scene("").memory.marks["kind"].any()
        assert np.linalg.norm(outputs.obstacles.points_m, axis=1).min() > 1.3
