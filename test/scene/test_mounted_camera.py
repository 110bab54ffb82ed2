"""Calibrations, frames and clocks that are sound, though unusual, give the right values."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from amr_trt.core.errors import FrameError
from amr_trt.core.health import Fault
from amr_trt.scene.events import Outputs
from amr_trt.scene.records import Transform
from support.rig import CAMERA, Rig
from support.scenes import BASE, OPTICAL, Camera, Thing, processed

PERSON = Thing(3, 0.4)
UNTURNED = (0, 0, 0, 1)
HALL = Thing(14, 0, None, 40, 4, 1)


def place_of(scene, camera, source="", frame_id=OPTICAL):
    result = camera.render([PERSON]).boxes()
    result.frame.source, result.frame.frame_id = source, frame_id
    outputs = processed(scene, result)
    assert not outputs.blindness
    return outputs.objects.centres_m[0, :2], outputs.obstacles


def scene_of(camera, **settings):
    return camera.scene(detections_3d=True, obstacles=True, odom_frame="", **settings)


@pytest.mark.parametrize(
    ("topic", "rectified", "right"),
    [
        ("/front/image_rect", "auto", True),
        ("/front/image_rect_color/compressed", "auto", True),
        ("/camera/infra1/image_rect_raw", "auto", True),
        ("/image_rect/image_raw", "auto", False),
        ("/front/image_rect", False, False),
        ("/front/image", True, True),
    ],
)
def test_a_topics_name_says_that_it_is_rectified_unless_the_user_does(topic, rectified, right):
    expected = place_of(scene_of(Camera()), Camera())[0]
    found = place_of(scene_of(Camera("plumb_bob"), rectified=rectified), Camera(), topic)[0]
    assert np.allclose(found, expected) == right


@pytest.mark.parametrize("frames", ["shared", "own", "own, and the first's in CameraInfo"])
def test_the_second_camera_of_a_stereo_pair_is_turned_by_r_and_moved_by_its_baseline_once(frames):
    lens, r = Camera(), Rotation.from_euler("xy", (3, -2), degrees=True)
    own = lens.turn * r  # The rectified rays are `lens`'s.
    first_m = lens.xyz_m - lens.turn.apply((0.3, 0, 0))
    p = (*lens.info.p[:3], -0.3 * lens.info.p[0], *lens.info.p[4:])
    scene = scene_of(lens, rectified=True)
    for name, xyz_m in (("first", first_m), ("second", lens.xyz_m)):
        scene.transforms.add(Transform(BASE, name, tuple(xyz_m), tuple(own.as_quat())))
    frame_id = "first" if frames == "shared" else "second"
    named = "second" if frames == "own" else "first"
    scene.set_camera_info(replace(lens.info, p=p, r=tuple(r.as_matrix().flat), frame_id=named))

    expected_m, plain = place_of(scene_of(lens), lens)
    found_m, obstacles = place_of(scene, lens, frame_id=frame_id)
    np.testing.assert_allclose(found_m, expected_m, atol=1e-6)
    origin_m = first_m if frames == "shared" else lens.xyz_m
    marks_m = own.apply(obstacles.in_frame(obstacles.points_m)) + origin_m
    np.testing.assert_allclose(marks_m, lens.turn.apply(plain.points_m) + lens.xyz_m, atol=1e-4)


@pytest.mark.parametrize(("apart_m", "one"), [(0, True), (0.015, False)])
def test_frames_that_tf_shows_to_coincide_are_one(apart_m, one):
    scene, shot = scene_of(CAMERA, depth=True), CAMERA.render([PERSON])
    scene.transforms.add(Transform(OPTICAL, "infra", (apart_m, 0, 0), UNTURNED))
    scene.add_depth(replace(shot.depth(), frame_id="infra"))
    assert processed(scene, shot.boxes()).objects.sources == ["depth" if one else "ground"]
    scene.set_camera_info(replace(CAMERA.info, frame_id="infra"))
    assert bool(processed(scene, shot.boxes()).objects) == one


def test_a_leading_slash_reaches_no_output():
    scene = scene_of(CAMERA, base_frame=f"/{BASE}")
    assert place_of(scene, CAMERA, frame_id=f"/{OPTICAL}")[1].frame_id == OPTICAL
    assert processed(scene, CAMERA.render([]).boxes()).objects.frame_id == BASE


@pytest.mark.parametrize("roll_deg", [0, 90, 180, -90, 170, 30])
def test_the_turn_puts_the_floor_at_the_bottom(roll_deg):
    camera = replace(CAMERA, rpy_deg=(roll_deg, 10, 0))
    shot = camera.render([])
    turn = camera.scene().camera.upright(shot.boxes().frame)
    floor = np.rot90(shot.shown == -1, -turn // 90)
    assert floor[-1].all() and not floor[0].all() and turn == round(roll_deg / 90) % 4 * 90


def test_a_frame_that_the_model_saw_before_it_could_be_turned_clears_nothing():
    rig = Rig(camera=replace(CAMERA, rpy_deg=(180, 15, 0)))
    rig.things, camera = [HALL], rig.perceiver.scene("").camera
    rig.run(0.2)
    (early,) = rig.events()
    assert camera.upright(replace(early.result.frame, frame_id="unknown")) == 0
    rig.stamp_ns += 1
    (late,) = rig.events()
    assert camera.upright(late.result.frame) == 180
    assert rig.perceiver.observe(early)[0].blindness.fault is Fault.NO_SCENE
    assert rig.perceiver.observe(late)[0].obstacles


@pytest.mark.parametrize("lead_s", [0.01, 0.25])
@pytest.mark.parametrize("step_s", [-3600, -5, -0.907, -0.31, -0.06, 0.4, 1.5, 3600])
def test_a_step_of_the_clock_misplaces_nothing_and_spares_the_frames_before_it(step_s, lead_s):
    """The robot drives at 1 m/s. TF leads the frames, as in a replay, and repeats the mount."""
    rig = Rig(depth=True, detections_3d=True)
    rig.things, transforms = [post := Thing(6, 0.5), HALL], rig.perceiver.transforms
    sent_ms, placed, rig.noise = -1003, [], 0.0005

    def stamp_ns(ms):
        return 10**13 + ms * 10**6 + round(step_s * 1e9) * (ms >= 1450)

    for ms in range(0, 3500, 100):
        while (sent_ms := sent_ms + 20) <= ms + lead_s * 1000:
            transforms.add(
                Transform("odom", BASE, (sent_ms / 1000, 0, 0), UNTURNED), stamp_ns(sent_ms)
            )
            if sent_ms % 1000 == 17:
                transforms.add(CAMERA.mount, stamp_ns(sent_ms))
        sent_ms -= 20
        rig.pose, rig.stamp_ns = (ms / 1000, 0, 0), stamp_ns(ms)
        sighting, depth = rig.events()
        heard = rig.perceiver.observe(sighting) + rig.perceiver.observe(depth)
        (rig.outputs,) = (each for each in heard if isinstance(each, Outputs))
        if rig.outputs.blindness:
            assert 1450 < ms < 1700 or (ms == 1400 and step_s == -0.06)
        else:
            placed += rig.outputs.objects.centres_m[:, 0].tolist()
            assert rig.marks_at(post, 0.4) == len(rig.marks())
    assert len(placed) > 20 and np.ptp(placed) < 0.15


def test_a_frame_from_after_a_step_back_is_not_placed_by_odometry_from_before_it():
    rig = Rig(detections_3d=True)
    rig.things, camera = [HALL], rig.perceiver.scene("").camera
    rig.run(2, 1)
    rig.stamp_ns -= 8 * 10**8
    (sighting,) = rig.events()
    camera.follow(sighting.result.frame)
    with pytest.raises(FrameError, match="has just stepped back"):
        camera.odometry(sighting.result.frame)
