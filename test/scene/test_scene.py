"""What a scene does with inputs that are missing, late or wrong."""

from dataclasses import asdict, replace

import numpy as np
import pytest

from amr_trt.core.errors import FrameError, UserError
from amr_trt.scene.config import SCENE_OPTIONS, SceneConfig
from amr_trt.scene.depth import Depth, metres
from amr_trt.scene.events import Outputs
from amr_trt.scene.scene import Scene
from amr_trt.sensors.camera.compressed_depth import depth_values
from support.scenes import LENSES, OPTICAL, Camera, Thing, processed

CAMERA = Camera(width=160, height=120)
SHOT = CAMERA.render([Thing(3, 0)], stamp_ns=10**9)
ALL = {"detections_3d": True, "obstacles": True, "speed_limit": True}


def test_all_is_off_by_default_and_each_setting_has_an_option():
    assert {key: option.default for key, option in SCENE_OPTIONS.items()} == asdict(SceneConfig())
    scene = Scene(SceneConfig())
    assert not scene.config.enabled and scene.track(SHOT.boxes()) is None
    assert processed(scene, SHOT.boxes()) == processed(scene, SHOT.floor()) == Outputs(10**9)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(12))
def test_any_boxes_from_any_mount_give_finite_points_and_unique_ids(seed):
    random = np.random.default_rng(seed)
    turn = (90 * (seed % 4), (0, 40, 90)[seed % 3], random.uniform(-180, 180))
    camera = Camera([*LENSES][seed // 3], 160, 120, rpy_deg=turn)
    body = ("0,1 0.5,0.7 1,1",)
    scene = camera.scene(track=True, depth=seed % 2 == 0, ignore_polygons=body, **ALL)
    shot = camera.render([Thing(2, 0)])
    for count in range(25):
        shot.stamp_ns += int(random.choice([3, 3, 10, 300, -50])) * 10**7
        result = shot.boxes()
        corners = np.sort(random.integers(0, 9, (count % 7, 2, 2)), 1).reshape(-1, 4) * (
            20,
            15,
            20,
            15,
        )
        rest = random.uniform((0.3, 0), (1, 2), (len(corners), 2))
        result.detections.rows = np.float32(np.column_stack([corners, rest[:, 0], rest[:, 1] // 1]))
        outputs = shot.through(scene, result)
        found, ids = outputs.objects, outputs.objects.ids
        assert len({*ids[ids >= 0]}) == (ids >= 0).sum() and outputs.person_m >= 0
        ranged = np.array(found.sources, str) != "none"
        assert (np.isfinite(found.centres_m).all(1) == ranged).all()
        assert (found.ranges_m[ranged] >= 0).all() and (found.sizes_m[ranged] >= 0).all()
        assert np.isfinite([*outputs.obstacles.points_m, *outputs.obstacles.ray_ends_m]).all()


def test_each_model_feeds_its_own_outputs():
    scene = CAMERA.scene(("floor", "people", "other"), floor_model="floor", track=True, **ALL)
    floor = SHOT.through(scene, SHOT.floor("floor"))
    people, other = (SHOT.through(scene, SHOT.boxes(model)) for model in ("people", "other"))
    assert floor.scan and floor.grid and not (floor.objects or floor.obstacles or floor.problems)
    assert people.objects and people.obstacles and not (people.scan or people.problems)
    assert other == Outputs(10**9, model="other")


@pytest.mark.parametrize(
    ("info", "mount", "words"),
    [
        (None, CAMERA.mount, "No CameraInfo has come"),
        (Camera().info, CAMERA.mount, "for 640x480, but the image is 160x120"),
        (replace(CAMERA.info, frame_id="rear"), CAMERA.mount, "is for `rear`"),
        (CAMERA.info, replace(CAMERA.mount, parent="base_link"), "it has base_link, front_optical"),
        (CAMERA.info, replace(CAMERA.mount, rotation=(0, 0, 0, 1)), "no optical frame"),
        (CAMERA.info, replace(CAMERA.mount, translation_m=(0, 0, 0)), "0.00 m above the floor"),
    ],
)
def test_with_no_geometry_nothing_is_given_and_the_cause_is_named(info, mount, words):
    scene = Scene(SceneConfig(floor_model="floor", **ALL), ("floor", "boxes"))
    if info:
        scene.set_camera_info(info)
    scene.transforms.add(mount)
    for result in (SHOT.floor("floor"), SHOT.boxes("boxes")):
        outputs = processed(scene, result)
        assert words in outputs.blindness.reason
        assert not (outputs.scan or outputs.grid or outputs.objects or outputs.obstacles)
    assert outputs.person_m == 0


@pytest.mark.parametrize(
    ("depth", "words"),
    [
        (None, "No depth has come"),
        (replace(SHOT.depth(), stamp_ns=95 * 10**7), "50 ms from the image's stamp"),
        (replace(SHOT.depth(), frame_id="depth_optical"), "Depth is in `depth_optical`"),
        (Depth(np.ones((90, 160), np.uint16), 10**9), "Depth is 160x90, but the image is 160x120"),
        (Depth(np.ones((3, 4), np.uint16), 10**9), "at least 8 pixels"),
        (Depth(np.zeros((120, 160), np.uint16), 10**9), "all holes"),
    ],
)
def test_without_its_depth_a_frame_clears_nothing(depth, words):
    scene = CAMERA.scene(depth=True, odom_frame="", **ALL)
    if depth:
        scene.depths.add(depth)
    outputs = processed(scene, SHOT.boxes())
    assert words in outputs.blindness.reason and outputs.obstacles is None
    assert outputs.objects.sources == ["ground"]


def test_depth_is_awaited_and_matched_by_stamp_at_any_scale():
    scene, far = CAMERA.scene(depth=True, **ALL), CAMERA.render([Thing(3.5, 0)]).depth().values
    assert scene.depths.awaits(5 * 10**8) and not scene.depths.awaits(10**9)  # Only at first.
    for ms in (934, 967):
        scene.depths.add(Depth(far, ms * 10**6))
        assert scene.depths.awaits(10**9)
    scene.depths.add(Depth(SHOT.depth("32FC1").values[::2, ::2], 998 * 10**6, OPTICAL))
    assert not scene.depths.awaits(10**9)
    scene.depths.add(Depth(far, 1015 * 10**6))
    assert processed(scene, SHOT.boxes()).objects.ranges_m[0] == pytest.approx(2.55, 0.02)


def test_depth_is_read_in_either_byte_order_with_padding_and_holes():
    rows = np.array([[1500, 0, 65535, 7]] * 2, ">u2").view(np.uint8).ravel()
    np.testing.assert_allclose(
        metres(depth_values(rows, 3, 2, 8, "16UC1", True))[1], (1.5, np.nan, np.nan)
    )
    assert np.isnan(metres(np.float32([0, -1, np.inf, np.nan]))).all()
    for encoding, words in (("32FC1", "too few"), ("bgr8", "expected 16UC1")):
        with pytest.raises(FrameError, match=words):
            depth_values(rows, 3, 2, 8, encoding)


def test_with_no_odometry_boxes_are_in_the_base_frame_with_no_velocity():
    scene = CAMERA.scene(track=True, **ALL)
    outputs = processed(scene, SHOT.boxes(), scene.track(SHOT.boxes()))
    assert (outputs.objects.frame_id, outputs.objects.velocities_mps) == ("base_footprint", None)
    assert (
        "no odometry" in outputs.problems[0].reason and outputs.obstacles and not outputs.blindness
    )


@pytest.mark.parametrize(
    ("settings", "result", "words"),
    [
        ({"floor_model": "x"}, SHOT.boxes(), "gives no masks"),
        ({"floor_model": "x", "floor_classes": ("driveable",)}, SHOT.floor(), "mean `drivable`"),
        ({"floor_model": "x", "floor_z_m": -9}, SHOT.floor(), "sees no floor within 6 m"),
        ({"obstacles": True}, SHOT.floor(), "gives no boxes"),
        ({"obstacles": True, "obstacle_classes": ("palet",)}, SHOT.boxes(), "mean `pallet`"),
        ({"speed_limit": True, "people_classes": ("Person",)}, SHOT.boxes(), "mean `person`"),
        ({"speed_limit": True}, SHOT.boxes(), "stamp stands still"),
    ],
)
def test_a_model_or_a_stamp_that_cannot_serve_is_never_an_all_clear(settings, result, words):
    scene = CAMERA.scene(**settings)
    outputs = [processed(scene, result) for _ in range(2)][-1]
    assert words in outputs.blindness.reason and not (outputs.scan or outputs.obstacles)
    assert outputs.person_m == 0 or not scene.config.speed_limit


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"floor_model": "flor"}, "Did you mean `floor`"),
        ({"camera_xyz_m": (0, 1)}, "has 2 numbers"),
        ({"camera_rpy_deg": (0, 10, 0)}, "Set both"),
        ({"people_near_m": 5}, "not below `people_far_m`"),
        ({"ignore_polygons": ("0,400 640,400 640,480",)}, "in shares"),
        ({"ignore_polygons": ("0,1 0.5 1,1",)}, "three or more corners"),
        ({"footprint": "[[1, 1], [2, 2], [3, 3]]"}, "corners in metres"),
        ({"footprint": "[[400, 300], [400, -300], [-400, 0]]"}, "corners in metres"),
        ({"footprint": "0.3"}, "corners in metres"),
        ({"calibration": "nowhere.yaml"}, "Cannot read"),
    ],
)
def test_bad_settings_are_refused_at_the_start(settings, words):
    with pytest.raises(UserError, match=words):
        Scene(SceneConfig(**settings), ("floor", "boxes"))
