"""`amr-trt calibrate`, on rendered rooms whose camera is known, and on real depth."""

import json
import sys
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import yaml
from scipy.spatial.transform import Rotation

from amr_trt.bench.pictures import photographs
from amr_trt.cli.main import main
from amr_trt.optimize.calibrate.corners import sharpened
from amr_trt.scene.config import SceneConfig
from amr_trt.scene.lens import CameraInfo
from amr_trt.scene.mounted_camera import BODY_FROM_OPTICAL
from amr_trt.scene.records import Transform
from amr_trt.scene.tags.config import FAMILIES
from amr_trt.scene.tags.detector import TagDetector
from amr_trt.tasks.boxes.masking import GREY
from replay.drives import DEPTH, IMAGE, INFO, camera_info, transforms
from support.bags import START_NS, TYPES, Entry, image_message, write_bag, write_mcap
from support.calibration import (
    TAG_M,
    WALLS,
    clutter,
    drive,
    hanging,
    lying,
    matrix,
    recording,
    wheels,
)
from support.models import manifest
from support.networks import chain
from support.scenes import BASE, LENSES, OPTICAL, Camera, Thing, step_down
from support.tags import VGA, corners_of, draw_tag

TAGS = ("--tags", "tag36h11", "--tag-size-m", TAG_M)
SMALL = Camera(width=320, height=240, xyz_m=(0.2, -0.1, 1.0), rpy_deg=(2, 20, 5))
BY_FLOOR, BY_DRIVE = [2, 3, 4], [0, 1, 5]
ONCE = [(0, 0, 0)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def calibrate(capsys):
    def run(entries, *flags, code=0):
        """The figures, or the last line of a refusal."""
        bag = [write_mcap(Path("bag.mcap"), entries, "none")] if entries is not None else []
        ended = main(["calibrate", *map(str, (*bag, "--json", *flags))])
        said = capsys.readouterr()
        assert ended == code, said.err
        return said.err.splitlines()[-1] if code else json.loads(said.out)

    return run


def room(camera=SMALL, things=(), poses=ONCE, **more):
    return recording(camera, poses, list(things), depth=True, **more)


def check(found, camera, observed, metres, degrees):
    """Just those values are given, each near the truth and within what it claims."""
    pose = np.array(found["camera_xyz_m"] + found["camera_rpy_deg"], float)
    within = np.array(found["within_xyz_m"] + found["within_rpy_deg"], float)
    assert np.flatnonzero(np.isfinite(pose)).tolist() == sorted(observed), found
    errors = np.abs((pose - (*camera.xyz_m, *camera.rpy_deg) + 180) % 360 - 180)
    assert (errors <= np.minimum(within, [metres] * 3 + [degrees] * 3))[observed].all(), found


def parameters(folder="calibration"):
    return yaml.safe_load(Path(folder, "camera.yaml").read_text())["/**/postprocess"][
        "ros__parameters"
    ]


def joint():
    element = ElementTree.parse("calibration/camera_joint.urdf").getroot()
    xyz, rpy = (np.array(element.find("origin").get(key).split(), float) for key in ("xyz", "rpy"))
    links = [element.find(key).get("link") for key in ("parent", "child")]
    return links, matrix(xyz, np.degrees(rpy))


def mount_of(camera):
    return matrix(camera.xyz_m, camera.turn.as_euler("xyz", degrees=True))


def static(parent, child, pose):
    turn = tuple(Rotation.from_matrix(pose[:3, :3]).as_quat())
    return Entry("/tf_static", START_NS, transforms(Transform(parent, child, pose[:3, 3], turn), 0))


@pytest.mark.parametrize(
    ("lens", "height_m", "roll", "pitch"),
    list(zip(LENSES, (1.0, 0.25, 1.8, 0.6), (0, 6, -3, 1), (15, 2, 40, -5), strict=True)),
)
def test_noisy_depth_of_a_cluttered_room(calibrate, lens, height_m, roll, pitch):
    camera = replace(SMALL, lens=lens, xyz_m=(0, 0, height_m), rpy_deg=(roll, pitch, 0))
    found = calibrate(room(camera, clutter(pitch + 5), ONCE * 3))
    check(found, camera, BY_FLOOR, 0.01, 0.3)


@pytest.mark.parametrize(
    "scene",
    [
        {
            "things": [Thing(1.5, 0.2, None, 1.6, 0.04, 2.0, above_m=0.55)]
        },  # A table fills the view.
        {"things": [Thing(1.2, 0, None, 3, 0.15, 1.2)]},  # So does a pallet, at its feet.
        {"floor": ((-9, 0), (1.7, 0), (11.7, 1))},
        {"floor": ((-9, 0), (1.7, 0), (11.7, -1))},
    ],
    ids=["table", "pallet", "ramp up", "ramp down"],
)
def test_a_larger_surface_is_not_taken_for_the_floor(calibrate, scene):
    check(calibrate(room(**scene)), SMALL, BY_FLOOR, 0.01, 0.3)


def test_at_a_drop_the_believed_height_chooses_and_the_other_level_is_named(calibrate):
    found = calibrate(room(floor=step_down(2, 0.5), believed=SMALL))
    check(found, SMALL, BY_FLOOR, 0.01, 0.3)
    assert "another level surface" in found["notes"][0]


def test_a_wall_is_no_floor(calibrate):
    camera = replace(SMALL, rpy_deg=(0, 0, 0))
    said = calibrate(room(camera, [Thing(1.3, 0, None, 9, 3, 0.2)]), code=2)
    assert "no floor" in said and not Path("calibration").exists()


def test_an_upside_down_camera_needs_tf_or_the_advised_flag(calibrate):
    camera = replace(SMALL, rpy_deg=(178, 20, 0))
    assert "`--camera-rpy-deg 178 20 YAW`" in calibrate(room(camera), code=2)
    check(calibrate(room(camera), "--camera-rpy-deg", 180, 0, 0), camera, BY_FLOOR, 0.01, 0.3)
    check(calibrate(room(camera, believed=camera)), camera, BY_FLOOR, 0.01, 0.3)


def test_people_are_masked_in_the_grid_of_a_camera_that_is_upside_down(calibrate, yolox):
    camera = Camera(rpy_deg=(180, 20, 0))
    person = cv2.resize(photographs()["astronaut.png"][::-1, ::-1], (300, 300))
    picture = np.full((camera.height, camera.width, 3), 40, np.uint8)
    picture[100:400, 150:450] = person
    entries = [
        entry._replace(message=image_message(picture, entry.logged_ns, frame_id=OPTICAL))
        if entry.topic == IMAGE
        else entry
        for entry in room(camera, believed=camera)
    ]
    for flags in (), ("--mask-people", "--model", yolox):
        calibrate(entries, "--overwrite", *flags)
        face = cv2.imread("calibration/grid.jpg")[300:380, 280:360]
        assert (np.mean(np.abs(face - np.int16(GREY)) < 8) > 0.6) == bool(flags)
    assert "Give that too" in calibrate(entries, "--model", yolox, code=2)
    nobody = manifest(chain(Path().absolute()))
    assert "means a person" in calibrate(entries, "--mask-people", "--model", nobody, code=2)


def test_a_ceiling_does_not_confirm_a_tf_that_is_upside_down(calibrate):
    camera, ceiling = replace(SMALL, rpy_deg=(0, 10, 0)), Thing(0, 0, None, 30, 0.1, 30, 1.6)
    found = calibrate(room(camera, [ceiling], believed=replace(camera, rpy_deg=(180, 10, 0))))
    check(found, camera, BY_FLOOR, 0.01, 0.3)
    assert "far from where it was believed to be, in roll" in found["notes"][0]


def test_a_camera_that_looks_straight_down_keeps_its_heading(calibrate):
    believed = replace(SMALL, rpy_deg=(0, 90, 30))
    turn = Rotation.from_euler("x", 1, degrees=True) * Rotation.from_euler("xyz", (0, 90, 30), True)
    camera = replace(SMALL, rpy_deg=tuple(turn.as_euler("xyz", degrees=True)))
    calibrate(room(camera, believed=believed))
    written = Rotation.from_euler("xyz", parameters()["camera_rpy_deg"], degrees=True)
    assert np.degrees((written * turn.inv()).magnitude()) < 0.3


def changed(entries, topic, change):
    for entry in entries:
        if (message := entry.message) and entry.topic == topic:
            kind = np.uint16 if topic == DEPTH else np.uint8
            pixels = change(message.data.view(kind).reshape(message.height, message.width, -1))
            message.data = np.ascontiguousarray(pixels, kind).view(np.uint8).ravel()
        yield entry


def test_mirrored_depth_is_refused(calibrate):
    things = [Thing(2, 0.7, None, 0.3), Thing(2.2, 0.2, None, 0.3), WALLS[0]]
    posts = np.isin(SMALL.render(things).shown, (0, 1))[..., None]
    entries = changed(room(things=things, poses=ONCE * 3), IMAGE, lambda bgr: bgr * ~posts)
    assert "aligned to the colour image" in calibrate(changed(entries, DEPTH, np.fliplr), code=2)


def test_a_tag_shows_that_depth_is_of_a_wider_view(calibrate):
    shrink = cv2.getRotationMatrix2D((320, 240), 0, 0.7)
    entries = changed(
        room(Camera(), tags=[(3, lying(1.5, 0))]),
        DEPTH,
        lambda depth: cv2.warpAffine(depth, shrink, (640, 480), flags=cv2.INTER_NEAREST),
    )
    assert "not aligned to the picture" in calibrate(entries, *TAGS)["notes"][0]


def test_a_loose_camera_gets_no_pose(calibrate):
    entries = [
        entry
        for number in range(4)
        for entry in list(room(replace(SMALL, rpy_deg=(0, 3 * number, 0)), poses=ONCE * 4))
        if (entry.logged_ns - START_NS) // (2 * 10**8) == number
    ]
    assert "only 1 of 4 frames agree" in calibrate(entries, code=2)


def test_the_floors_of_five_real_frames_agree(calibrate, shared):
    folder = shared / "rgbd"
    info = CameraInfo(640, 480, (518, 0, 325.5, 0, 519, 253.5, 0, 0, 1), p=(0,) * 12)
    ups, offsets_m, poses = [], [], np.loadtxt(folder / "pose.txt")
    for number, pose in enumerate(poses, 1):
        colour, depth = (
            cv2.imread(f"{folder}/{kind}{number}.png", -1) for kind in ("color", "depth")
        )
        messages = {
            INFO: camera_info(info, START_NS),
            IMAGE: image_message(colour, START_NS),
            DEPTH: image_message(depth, START_NS, "16UC1"),
        }
        found = calibrate([Entry(topic, START_NS, each) for topic, each in messages.items()])
        turn = matrix((0, 0, 0), (*found["camera_rpy_deg"][:2], 0))[:3, :3] @ BODY_FROM_OPTICAL
        ups.append(Rotation.from_quat(pose[3:]).apply(turn[2]))
        offsets_m.append(found["camera_xyz_m"][2] - ups[-1] @ pose[:3])
    assert max(np.degrees(np.arccos(a @ b)) for a, b in combinations(ups, 2)) < 3
    # Planes at an angle are compared where the floor was seen: some 3 m ahead of the cameras.
    ahead = Rotation.from_quat(poses[:, 3:]).apply((0, 0.6, 3)) + poses[:, :3]
    assert np.ptp(np.array(ups) @ ahead.mean(0) + offsets_m) < 0.05


@pytest.mark.parametrize(
    ("lens", "height_m", "pitch", "ahead_m"),
    list(zip(LENSES, (1.0, 0.3, 1.2, 0.7), (15, 10, 55, 20), (1.7, 0.7, 0.6, 1.0), strict=True)),
)
def test_one_tag_on_the_floor(calibrate, lens, height_m, pitch, ahead_m):
    camera = Camera(lens, xyz_m=(0, 0, height_m), rpy_deg=(-2, pitch, 0))
    found = calibrate(recording(camera, tags=[(3, lying(ahead_m, 0.2, 7 * pitch))]), *TAGS)
    check(found, camera, BY_FLOOR, 0.02, 0.5)


def test_tags_on_a_wall_or_a_box_are_not_the_floor(calibrate):
    camera = Camera(rpy_deg=(1, 25, 0))
    others = [(1, hanging(1.5, 0.5, 0.8)), (2, lying(1.2, -0.4, z=0.15))]
    found = calibrate(recording(camera, ONCE, tags=[*others, (3, lying(1.4, 0.1))]), *TAGS)
    check(found, camera, BY_FLOOR, 0.02, 0.5)
    said = calibrate(recording(camera, ONCE, tags=others[:1]), *TAGS, code=2)
    assert "No tag lies on the floor" in said


@pytest.mark.parametrize(
    "family", ["tag36h11", "tagStandard41h12", "tagCircle21h7", "aruco_4x4_50"]
)
def test_gamma_does_not_move_the_corners(family):
    pose = np.linalg.inv(mount_of(Camera(rpy_deg=(0, 25, 0)))) @ lying(1.5, 0.2, 30)
    sharp = draw_tag(np.full((480, 640), 120, np.uint8), 5, TAG_M, pose, family=family)
    grey = np.uint8(cv2.GaussianBlur((sharp / 255) ** 2.2, (0, 0), 0.8) ** (1 / 2.2) * 255)
    (tag,) = TagDetector(family).find(grey, VGA)
    errors = sharpened(tag, grey, FAMILIES[family].cells, VGA).corners - corners_of(pose, TAG_M)
    assert np.abs(errors).max() < 0.15


WINDING = drive((0, 25), (0, -50), (0, 25), (0.8, 0), (0.4, 30), (0.4, -50), steps=4)
ON_A_WALL = [(0, hanging(2.8, -0.7, 0.7)), (1, hanging(2.8, 0.6, 0.4))]
ON_THE_FLOOR = [(2, lying(1.7, 0.3, 40)), (3, lying(2.5, -0.3))]
DRIVEN = Camera(xyz_m=(0.31, -0.07, 0.7), rpy_deg=(1.5, 14, 4))


def driven(poses=WINDING, tags=ON_A_WALL, camera=DRIVEN, **more):
    return recording(camera, poses, tags=tags, **{"told": wheels(poses, 1)} | more)


def test_a_drive_with_poor_odometry_and_late_stamps_gives_the_whole_pose(calibrate):
    found = calibrate(driven(tags=ON_A_WALL[:1] + ON_THE_FLOOR, late_ms=20), *TAGS)
    check(found, DRIVEN, range(6), 0.02, 0.5)
    assert parameters()["camera_rpy_deg"] == found["camera_rpy_deg"] and not found["notes"]


def test_a_rear_camera_upside_down_with_tags_on_a_wall_lacks_only_its_height(calibrate):
    camera = Camera(xyz_m=(-0.3, 0.1, 0.5), rpy_deg=(179, 5, -177))
    tags = [(number, lying(0.9, 0, 180) @ pose) for number, pose in ON_A_WALL]
    found = calibrate(driven(tags=tags, camera=camera), *TAGS, "--camera-rpy-deg", 180, 0, 0)
    check(found, camera, [0, 1, 3, 4, 5], 0.02, 0.5)
    assert found["out"] is None and "nothing gives z" in found["notes"][-1]


@pytest.mark.parametrize(
    ("legs", "observed"),
    [([(1.4, 0)], [*BY_FLOOR, 5]), ([(0, 30), (0, -60)], BY_FLOOR), ([(1.2, 30)], BY_FLOOR)],
    ids=["straight", "on the spot", "one arc"],
)
def test_what_a_drive_cannot_show_is_null(calibrate, legs, observed):
    poses = drive(*legs, steps=12 // len(legs))
    found = calibrate(driven(poses, ON_A_WALL + ON_THE_FLOOR[:1], told=poses), *TAGS)
    check(found, DRIVEN, observed, 0.02, 0.5)


def test_a_size_that_includes_the_margin_is_refused(calibrate):
    entries = driven(drive((1.4, 0)), ON_THE_FLOOR)
    assert "1.2" in (said := calibrate(entries, *TAGS[:3], 0.2, code=2)) and "black square" in said


def test_odometry_that_turns_the_wrong_way_gives_no_yaw(calibrate):
    told = [pose * (1, 1, -1) for pose in WINDING[:16]]
    found = calibrate(driven(WINDING[:16], ON_A_WALL + ON_THE_FLOOR, told=told), *TAGS)
    assert "turns the other way" in found["notes"][0]
    check(found, DRIVEN, BY_FLOOR, 0.02, 0.5)


def test_the_files_hold_what_was_measured_and_tf_for_the_rest(calibrate):
    believed = replace(SMALL, xyz_m=(0.2, -0.1, 0.96), rpy_deg=(0, 17, 5))
    calibrate(room(believed=believed))
    config = SceneConfig(**parameters())
    assert config.camera_xyz_m == pytest.approx(SMALL.xyz_m, abs=0.005)
    assert config.camera_rpy_deg == pytest.approx(SMALL.rpy_deg, abs=0.1)
    assert (
        "# yaw was NOT observed. It is kept from TF." in Path("calibration/camera.yaml").read_text()
    )
    assert joint() == ([BASE, OPTICAL], pytest.approx(mount_of(SMALL), abs=0.005))

    grid = cv2.imread("calibration/grid.jpg").astype(int)
    green = grid[..., 1] - grid[..., 0] > 40
    for x, on_a_line in ((1.5, True), (1.75, False), (2.0, True)):
        seen = np.linalg.inv(mount_of(SMALL)) @ (x, 0.25, 0, 1)
        u, v, _ = np.rint(np.reshape(SMALL.info.k, (3, 3)) @ seen[:3] / seen[2]).astype(int)
        assert green[v - 1 : v + 2, u].any() == on_a_line


@pytest.mark.parametrize("joined", [True, False])
def test_the_joint_ends_where_the_drivers_own_frames_start(calibrate, joined):
    inside, deck = matrix((0, 0.015, 0), (-90, 0, -90)), matrix((0.05, 0, 0.1), (0, 0, 0))
    entries = [static("front_link", OPTICAL, inside), static(BASE, "base_link", deck)]
    entries += [static("base_link", "front_link", matrix((0.15, -0.115, 0.9), (0, 20, 5)))] * joined
    rough = ("--camera-xyz-m", *SMALL.xyz_m, "--camera-rpy-deg", 0, 10, 5)
    calibrate([*entries, *room()], *rough)
    links, origin = joint()
    assert links == ["base_link" if joined else BASE, "front_link"]
    above = deck if joined else np.eye(4)
    assert above @ origin @ inside == pytest.approx(mount_of(SMALL), abs=0.005)


def test_the_right_camera_of_a_pair_gives_the_pose_of_the_frame_that_it_names(calibrate):
    """Its lens is 0.3 m to the right of that frame, and so lower, as the camera is rolled."""
    frame = replace(SMALL, rpy_deg=(10, 20, 0))
    lens = replace(frame, xyz_m=tuple((mount_of(frame) @ (0.3, 0, 0, 1))[:3]))
    entries = list(room(lens))
    info = next(entry.message for entry in entries if entry.topic == INFO)
    info.p[3] = -0.3 * info.p[0]
    check(calibrate(entries, "--rectified"), frame, BY_FLOOR, 0.01, 0.3)


def test_a_named_camera_on_a_base_above_the_floor(calibrate):
    found = calibrate(room(), "--camera", "rear", "--base-frame", "base_link", "--floor-z-m", -0.1)
    assert found["camera_xyz_m"] == [None, None, pytest.approx(0.9, abs=0.005)]
    assert parameters()["rear"].items() >= {"base_frame": "base_link", "floor_z_m": -0.1}.items()
    assert "0 stands in for x, y and yaw" in found["notes"][-1]


def test_the_robots_own_deck_can_be_covered(calibrate):
    deck = Thing(0.5, 0, None, 3, 0.5, 1.0)
    found = calibrate(room(things=[deck]), "--ignore-polygons", "0,1 0,0.6 1,0.6 1,1")
    assert not any("another level" in note for note in found["notes"])
    assert "another level" in calibrate(room(things=[deck]))["notes"][0]


def test_nothing_is_overwritten_unasked(calibrate):
    assert [calibrate(room())["out"] for _ in range(2)] == ["calibration", "calibration-2"]
    Path("calibration/camera.yaml").write_text("mine")
    assert "--overwrite" in calibrate(room(), "--out", "calibration", code=2)
    assert Path("calibration/camera.yaml").read_text() == "mine"
    calibrate(room(), "--out", "calibration", "--overwrite")
    assert parameters() == parameters("calibration-2")


def test_the_table_says_what_was_not_observed(capsys):
    bag = write_bag("old", room(believed=SMALL), "ros1")
    assert main(["calibrate", str(bag)]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert "not observed" in rows["yaw"] and rows["yaw"].endswith("5.00 (TF)")
    assert float(rows["pitch"].split()[2]) == pytest.approx(20, abs=0.1)


def without(topic):
    return [entry for entry in room() if entry.topic != topic]


def with_depth(values, frame_id=OPTICAL):
    message = image_message(np.uint16(values), START_NS, "16UC1", frame_id)
    return [*without(DEPTH), Entry(DEPTH, START_NS + 3, message)]


@pytest.mark.parametrize(
    ("entries", "flags", "advice"),
    [
        (lambda: None, [], "either a bag or `--live`"),
        (lambda: None, ["no.mcap"], "does not exist"),
        (room, ["--seconds", 5], "`--seconds` is for `--live`"),
        (room, TAGS[:2], "`--tag-size-m`"),
        (room, ["--camera-rpy-deg", 0, 20], "expected [roll, pitch, yaw]"),
        (room, ["--camera", "/front/image"], "`--topic` chooses"),
        (room, [*TAGS, "--no-depth"], "No tag of the family tag36h11"),
        (lambda: without(INFO), [], "`--calibration`"),
        (lambda: without(DEPTH), [], "lay a tag on the floor"),
        (lambda: with_depth(np.zeros((240, 320))), [], "nearly all holes"),
        (lambda: with_depth(np.full((240, 320), 900), "infrared"), [], "aligned"),
        (
            lambda: with_depth(np.random.default_rng(0).integers(300, 6000, (240, 320))),
            [],
            "Depth shows no",
        ),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(calibrate, entries, flags, advice):
    assert advice in calibrate(entries(), *flags, code=2)
    assert not Path("calibration").exists()


@pytest.mark.node
def test_live_topics():
    from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data

    from amr_trt.ros.names import message_class
    from support.robot import Robot

    with Robot() as robot:
        sends = []
        for topic, _, message in room(believed=SMALL):
            type, latched = message.__msgtype__, topic == "/tf_static"
            qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL) if latched else 1
            qos = qos_profile_sensor_data if topic == INFO else qos
            publisher = robot.node.create_publisher(message_class(type), topic[1:], qos)
            publisher.publish(data := bytes(TYPES.serialize_cdr(message, type)))
            sends += [] if latched else [(publisher, data)]
        flags = ["--live", "--seconds", "1", "--topic", robot.namespace + IMAGE]
        robot.start([sys.executable, "-m", "amr_trt", "calibrate", *flags, "--out", Path.cwd()])
        robot.until(
            lambda: robot.process.poll() is not None,
            lambda: [publisher.publish(data) for publisher, data in sends],
            every_s=0.1,
        )
        assert robot.process.returncode == 0, robot.log
    assert parameters(".")["camera_rpy_deg"] == pytest.approx(SMALL.rpy_deg, abs=0.1)
