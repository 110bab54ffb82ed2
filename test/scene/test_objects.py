"""3D boxes and velocities, in rendered scenes and in real ones."""

import json
from collections import defaultdict
from functools import cache

import cv2
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from amr_trt.core.results import Detections, Result
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.depth import Depth
from amr_trt.scene.lens import CameraInfo
from amr_trt.scene.records import Transform
from amr_trt.scene.scene import Scene
from support.pipelines import config, detect, frame
from support.scenes import BASE, LENSES, Camera, Thing, pallet, processed

CAMERA = Camera()
STILL = (
    *(Thing(*at) for at in [(4, 1.5), (2.5, 5.5), (5, -0.5), (-3, 4), (3, 2.8)]),
    *(pallet(*at) for at in [(5, 4), (-1, 6), (1, 4.5)]),
)


def objects(shot, camera=CAMERA, **settings):
    return shot.through(camera.scene(detections_3d=True, **settings)).objects


def on_a_circle(seconds):
    """1.5 m/s and 1 rad/s."""
    return 1.5 * np.sin(seconds), 1.5 * (1 - np.cos(seconds)), seconds


@cache
def drive(lens):
    """The boxes and depth of 2.5 s at 30 fps."""
    camera = Camera(lens, 480, 360)
    return camera, [camera.render(STILL, on_a_circle(n / 30), n * 10**9 // 30) for n in range(75)]


@pytest.mark.parametrize("lens", LENSES)
def test_ranges_are_within_3_percent(lens):
    camera = Camera(lens)
    scenes = [camera.scene(detections_3d=True, depth=depth) for depth in (False, True)]
    worst = defaultdict(float)
    for make, half_m in ((Thing, 0.25), (pallet, 0.6)):
        for range_m, bearing in ((1.5, -0.4), (1.5, 0.2), (3, 0), (3, -0.4), (5, 0.2), (5, -0.4)):
            x, y = (range_m + half_m) * np.array([np.cos(bearing), np.sin(bearing)])
            shot = camera.render([make(x + 0.2, y)])
            for scene, source in zip(scenes, ("ground", "depth"), strict=True):
                found = shot.through(scene).objects
                assert found.sources == [source]
                error = abs(found.ranges_m[0] / shot.things[0].range_from(0.2, 0) - 1)
                worst[source] = np.maximum(worst[source], error)
    print(", ".join(f"by {source} {error:.1%}" for source, error in worst.items()))
    assert all(error < 0.03 for error in worst.values())


@pytest.mark.parametrize("depth", [False, True])
@pytest.mark.parametrize("roll_deg", [0, 90, 180, 270])
def test_a_box_has_the_objects_place_and_size_however_the_camera_is_rolled(roll_deg, depth):
    camera = Camera(rpy_deg=(roll_deg, 10, 0))
    found = objects(camera.render([Thing(10.5, 8.2)], (10, 5, np.pi / 2)), camera, depth=depth)
    assert found.frame_id == "odom"
    np.testing.assert_allclose(found.centres_m[0], (10.5, 8.2, 0.85), atol=0.1)
    np.testing.assert_allclose(found.sizes_m[0], (0.5, 0.5, 1.7), rtol=0.2)


def test_depth_sees_past_noise_holes_a_post_in_front_and_a_wall_behind():
    post, wall = Thing(2, 0.03, None, width_m=0.05), Thing(4.7, 0, None, 9, 3, 1)
    shot, random = CAMERA.render([Thing(3.45, 0), post, wall]), np.random.default_rng(0)
    shot.depth_m *= random.normal(1, 0.01, shot.depth_m.shape)
    shot.depth_m[random.random(shot.depth_m.shape) < 0.3] = 0
    shot.depth_m[random.random(shot.depth_m.shape) < 0.02] = 0.5
    found = objects(shot, depth=True)
    assert found.sources == ["depth"] and found.ranges_m[0] == pytest.approx(3, 0.03)
    assert found.sizes_m[0, 0] < 0.6


@pytest.mark.parametrize("seen_m", [0, np.nan, 9])
def test_where_depth_misses_an_object_its_foot_places_it(seen_m):
    shot = CAMERA.render([Thing(3.45, 0)])
    shot.depth_m[shot.shown == 0] = seen_m
    found = objects(shot, depth=True)
    assert found.sources == ["ground"] and found.ranges_m[0] == pytest.approx(3, 0.03)


def test_an_object_with_no_usable_range_says_so():
    shot = CAMERA.render([Thing(1.1, 0.3), Thing(4, -1.5, "pallet", 0.3, 0.3, above_m=1.4)])
    found = objects(shot)
    assert found.sources == ["none", "none"]
    assert np.isnan([*found.centres_m.ravel(), *found.sizes_m.ravel(), *found.ranges_m]).all()
    assert objects(shot, depth=True).sources == ["depth", "depth"]


@pytest.mark.parametrize("roll_deg", [0, 90, 180, 270])
@pytest.mark.parametrize(
    ("x", "rim_m", "depth"), [(3.45, 0.3, True), (3.45, 0.7, False), (20, 0.1, False)]
)
def test_a_hidden_or_distant_foot_gives_no_range_but_a_near_limit(x, rim_m, depth, roll_deg):
    camera = Camera(rpy_deg=(roll_deg, 10, 0))
    shot = camera.render([Thing(x, 0), Thing(2.7, 0, None, 2, rim_m, 0.4)])
    shot.depth_m[shot.shown == 0] = 0
    outputs = shot.through(camera.scene(detections_3d=True, depth=depth, speed_limit=True))
    assert outputs.objects.sources == ["none"] and x / 2.5 < outputs.person_m < x - 0.45


@pytest.mark.parametrize("bottom", [134, 170])
def test_a_real_box_on_a_wall_at_7_m_is_not_put_at_45_m_or_14_m(shared, bottom):
    values = cv2.imread(str(shared / "rgbd/depth1.png"), cv2.IMREAD_UNCHANGED)
    values[134:bottom, 22:57] = 0
    mount = {"camera_xyz_m": (0, 0, 1.4), "camera_rpy_deg": (0, 15, 0), "odom_frame": ""}
    scene = Scene(SceneConfig(detections_3d=True, depth=True, **mount))
    scene.set_camera_info(CameraInfo(640, 480, (518, 0, 325.5, 0, 519, 253.5, 0, 0, 1)))
    scene.depths.add(Depth(values, 0))
    found = Detections.of([(22, 99, 57, bottom)], [0.9], [0])
    result = Result(frame(np.zeros((480, 640, 3), np.uint8)), "", "", ("clock",), found)
    assert processed(scene, result).objects.sources == ["none"]


@pytest.mark.parametrize(("depth", "every"), [(True, 1), (True, 2), (True, 4), (False, 2)])
@pytest.mark.parametrize("lens", ["pinhole", "plumb_bob"])
def test_still_objects_keep_their_ids_and_stay_still_while_the_robot_turns(lens, depth, every):
    camera, shots = drive(lens)
    scene = camera.scene(detections_3d=True, track=True, depth=depth)
    ids, speeds_mps = defaultdict(set), []
    for shot in shots[::every]:
        found = shot.through(scene).objects
        for number, id in zip(shot.detected, found.ids.tolist(), strict=True):
            ids[number].add(id)
        speeds_mps += np.linalg.norm(found.velocities_mps[found.ranges_m <= 5], axis=1).tolist()
    assert [len(each) for each in ids.values()] == [1] * len(STILL)
    assert len(set.union(*ids.values()) - {-1}) == len(STILL)
    assert np.isfinite(speeds_mps).mean() > (0.5 if depth else 0.15)
    print(f"The fastest reads {np.nanmax(speeds_mps):.3f} m/s.")
    assert np.nanmax(speeds_mps) < 0.1


@pytest.mark.parametrize("depth", [False, True])
def test_a_walker_reads_their_own_velocity_from_a_turning_robot(depth):
    scene = CAMERA.scene(detections_3d=True, track=True, depth=depth)
    for count, seconds in enumerate([0, 0.1, 0.2, 0.45, 0.5, 0.6, 0.8]):
        walker = Thing(4 - 0.5 * seconds, 1 + 1.2 * seconds)
        shot = CAMERA.render([walker], on_a_circle(seconds), round(seconds * 1e9))
        velocity = shot.through(scene).objects.velocities_mps[0]
        assert count > 1 or np.isnan(velocity).all()
    np.testing.assert_allclose(velocity, (-0.5, 1.2, 0), atol=0.1)


def test_odometry_carries_predicted_boxes_through_a_sudden_turn():
    scene, things = CAMERA.scene(track=True), [Thing(4, 0), Thing(4, 1), Thing(4, 2)]
    for count in range(3):
        CAMERA.render(things, (0, 0, 0), count * 10**8).through(scene)
    shot = CAMERA.render(things, (0, 0, 0.25), 3 * 10**8)  # Each is now where the next was.
    scene.transforms.add(shot.odometry, shot.stamp_ns)
    predicted, ids = scene.predict("", shot.boxes().frame)
    np.testing.assert_allclose(predicted.rows, shot.boxes().detections.rows, atol=12)
    assert ids.tolist() == scene.track(shot.boxes()).tolist() == [1, 2, 3]


def test_a_real_chair_lands_on_itself_from_five_poses_in_both_encodings(shared, yolox):
    folder = shared / "rgbd"
    lens = json.loads((folder / "intrinsics.json").read_text())
    k = (lens["fx"], 0, lens["cx"], 0, lens["fy"], lens["cy"], 0, 0, 1)
    poses = np.loadtxt(folder / "pose.txt")
    frames = [frame(cv2.imread(str(folder / f"color{n + 1}.png")), n * 10**9) for n in range(5)]
    results = detect(config(yolox), frames)
    # The poses know no floor. This is the plane of the carpet in the first depth image.
    up, height_m = Rotation.from_quat(poses[0, 3:]).apply([-0.044, -0.963, -0.266]), 1.43
    level = Rotation.align_vectors([[0, 0, 1]], [up])[0]
    centres_m = {}
    for encoding in ("16UC1", "32FC1"):
        scene = Scene(SceneConfig(detections_3d=True, depth=True))
        scene.set_camera_info(CameraInfo(640, 480, k))
        for number, (pose, result) in enumerate(zip(poses, results, strict=True)):
            stamp_ns = result.frame.stamp_ns
            x, y, z = level.apply(pose[:3] - poses[0, :3])
            turn = tuple((level * Rotation.from_quat(pose[3:])).as_quat())
            scene.transforms.add(Transform("odom", BASE, (x, y, 0), (0, 0, 0, 1)), stamp_ns)
            scene.transforms.add(Transform(BASE, "camera", (0, 0, z + height_m), turn), stamp_ns)
            values = cv2.imread(str(folder / f"depth{number + 1}.png"), cv2.IMREAD_UNCHANGED)
            if encoding == "32FC1":
                values = np.float32(np.where(values, values / 1000, np.nan))
            scene.depths.add(Depth(values, stamp_ns))
            found = processed(scene, result).objects
            assert (found.labels[0], found.sources[0]) == ("chair", "depth")  # The armchair.
            centres_m.setdefault(encoding, []).append(found.centres_m)
    apart_m = pdist([centres[0] for centres in centres_m["16UC1"]]).max()
    print(f"The armchair's five places are at most {apart_m:.3f} m apart.")
    assert apart_m < 0.3
    np.testing.assert_allclose(*(np.vstack(each) for each in centres_m.values()), atol=0.001)
