"""The live view and `overlay/compressed`, on the real nodes and on loopback."""

import base64
import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from http.client import HTTPConnection

import cv2
import numpy as np
import psutil
import pytest
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CompressedImage, Image, LaserScan
from tf2_msgs.msg import TFMessage

from amr_trt.core.errors import UserError
from amr_trt.core.frame import Frame
from amr_trt.ros.scene.messages import transform_message
from amr_trt.ros.telemetry.server import MOST_CONNECTIONS, listening
from amr_trt.ros.telemetry.view import MOST_VIEWERS
from amr_trt.tasks.boxes.masking import GREY
from replay.drives import CAMERA, colour_detector, floor_model
from support.checkout import ROOT
from support.isolation import free_port
from support.lidars import Lidar
from support.models import manifest
from support.robot import image_message
from support.scene_drivers import Drivers
from support.scenes import Thing, pallet
from support.watchdog import Guard
from tools.live_demo import SETTINGS, Warehouse

HOME = "127.0.0.1"
MARKUP = '<img src=x onerror="document.title=1">&amp;</script>'
UNWATCHED = {"backend": "cpu", "max_age_s": 0.0, "frozen_s": 0.0, "timeout_s": 60.0}
SHOT = CAMERA.render([Thing(3, 0.8), pallet(4, -1)])


def get(port, path="/state", method="GET", **headers):
    headers = {"X-Viewer": "a"} | {key.replace("_", "-"): text for key, text in headers.items()}
    with closing(HTTPConnection(HOME, port, timeout=30)) as connection:
        connection.request(method, path, headers=headers)
        answer = connection.getresponse()
        return answer.status, answer.read()


def watched(port):
    """The state, and its pictures by name."""
    text, _, rest = get(port)[1].partition(b"\n")
    state, pictures = json.loads(text), {}
    for name, size in state["pictures"]:
        pictures[name], rest = decoded(rest[:size]), rest[size:]
    return state, pictures


def lies_at(cloud, place_m):
    points_m = np.frombuffer(base64.b64decode(cloud), "<i2").reshape(-1, 2) / 100
    return len(points_m) and np.abs(points_m - place_m).max() < 0.5


def decoded(jpeg):
    return cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR)


def test_the_page_in_a_browser(robot, page, tmp_path):
    port, requests, errors = free_port(), [], []
    onnx = colour_detector(tmp_path).replace(".yaml", ".onnx")
    model = manifest(onnx, family="yolo_end_to_end", labels=["person", MARKUP])
    patient = {"people_stale_s": 10.0, "people_far_m": 30.0, "covered_s": 0.3}
    patient["lidar_timeout_s"] = 3.0
    nodes = robot.host(SETTINGS | UNWATCHED | patient | {"model": model, "view_port": port})
    guard, world, faults = Guard(robot, tmp_path).start(), Warehouse(robot.node), {}
    guard.tree.show(61, watts=12)

    def until(condition):
        return robot.until(condition, lambda: world.step(**faults), 0.2)

    def shows(selector, *texts):
        until(lambda: all(text in page.inner_text(selector) for text in texts))

    def picture(number=0):
        return page.locator("#tiles canvas").nth(number).evaluate("canvas => canvas.toDataURL()")

    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(home := f"http://{HOME}:{port}/")
    shows("body", "Seeing", "61\xa0°C", "12\xa0W", "A person is near", f"1 {MARKUP}", "Hz")
    shows("#legend", "obstacle", "lidar")
    assert page.locator("#tiles b").all_inner_texts() == ["front", "rear"]
    until(lambda: picture(0) != picture(1))
    assert page.locator("img").count() == 0 and page.title().endswith("Live view")
    page.screenshot(path=tmp_path / "laptop.png")

    # One browser stops in its script, and one client neither ends its request nor reads.
    other = page.context.browser.new_page()
    other.goto(home)
    until(lambda: "Seeing" in other.title())
    debugger = other.context.new_cdp_session(other)
    debugger.send("Debugger.enable"), debugger.send("Debugger.pause")
    with socket.create_connection((HOME, port)) as stalled:
        stalled.sendall(b"GET /state HTTP/1.0\r\n")
        for _ in range(3):
            until(lambda before=picture(): picture() != before)  # noqa: B008
    debugger.send("Debugger.resume"), other.close()

    faults["covered"] = ["rear"]
    shows("body", "Not seeing", "The robot cannot see", "Fault: covered")
    faults["silent"] = ["rear", "lidar"]
    shows("figure.stale", "rear", "No picture for")
    shows("#above", "The lidar is stale: silent.")
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.screenshot(path=tmp_path / "phone.png", full_page=True)
    guard.stop()
    shows("#figures", "The watchdog is silent")
    assert "°C" not in page.inner_text("#heat")
    assert not errors and set(requests) == {home, f"{home}state"}
    nodes.close()
    page.wait_for_selector("main.lost")
    assert page.inner_text("#verdict") == "No answer from the robot"


def test_another_sites_page_gets_nothing(robot, page, tmp_path):
    ours, theirs = free_port(), free_port()
    nodes = robot.host(UNWATCHED | {"model": colour_detector(tmp_path), "view_port": ours})
    home = f"http://{HOME}:{ours}/"

    def site(request, start):
        start("200 OK", [("Content-Type", "text/html")])
        return [f'<iframe src="{home}" referrerpolicy="no-referrer"></iframe>'.encode()]

    with listening("site", HOME, theirs, site):
        page.goto(f"http://{HOME}:{theirs}/")
        assert page.frames[1].locator("#verdict").count() == 0
        ask = "([url, how]) => fetch(url, how).then(answer => answer.text(), () => '')"
        for how in {"headers": {"X-Viewer": "a"}}, {"mode": "no-cors"}:
            assert page.evaluate(ask, [f"{home}state", how]) == ""
    assert not any(overlay.pictures for overlay in nodes.nodes.postprocess.overlays.values())
    headers = page.goto(home).headers  # Over a network, no browser says where a request is from.
    assert "frame-ancestors 'none'" in headers["content-security-policy"]

    for host in "localhost:9", "[::1]", "10.1.2.3:80", socket.gethostname().upper():
        assert get(ours, "/", Host=host)[0] == 200
    for host in f"rebound.example:{ours}", "127.0.0.1.example", "localhost@example", "":
        assert get(ours, Host=host)[0] == get(ours, "/", Host=host)[0] == 403
    for sender in "null", f"http://{HOME}:{theirs}", f"http://{HOME}:{ours}.example":
        assert get(ours, Origin=sender)[0] == get(ours, "/", Referer=sender)[0] == 403
    assert get(ours, Sec_Fetch_Site="cross-site")[0] == get(ours, X_Viewer="")[0] == 403
    assert get(ours, method="POST")[0] == 405 and get(ours, "/../setup.py")[0] == 404


def test_it_is_off_unless_asked_for_and_names_a_bad_setting(robot, tmp_path):
    def ports():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    values, before = UNWATCHED | {"model": colour_detector(tmp_path)}, ports()
    robot.host(values)
    assert ports() == before
    robot.host(values | {"view_port": (port := free_port())})
    assert ports() - before == {(HOME, port)}
    with pytest.raises(UserError, match=f"`view_port` {port} cannot be opened"):
        robot.host(values | {"view_port": port})
    with pytest.raises(UserError, match="`view_address` is 'robot'"):
        robot.host(values | {"view_port": port, "view_address": "robot"})


@pytest.mark.parametrize("track", [False, True])
def test_frames_pay_only_while_one_of_few_viewers_watches(robot, tmp_path, monkeypatch, track):
    copies, kept, port = [], Frame.kept, free_port()
    monkeypatch.setattr(Frame, "kept", lambda frame: copies.append(1) or kept(frame))
    values = {"model": colour_detector(tmp_path), "view_port": port, "track": track}
    nodes = robot.host(UNWATCHED | values)
    (overlay,) = nodes.nodes.postprocess.overlays.values()
    camera, message = robot.camera(), image_message(SHOT.picture)
    robot.ask(camera, message)
    assert not copies
    robot.until(lambda: watched(port)[1], lambda: camera.publish(message), 0.1)
    assert copies
    if track:
        return
    statuses = [get(port, X_Viewer=str(number))[0] for number in range(MOST_VIEWERS)]
    assert statuses == [200] * (MOST_VIEWERS - 1) + [503]
    with ExitStack() as stack:
        for _ in range(MOST_CONNECTIONS + 1):
            last = stack.enter_context(socket.create_connection((HOME, port), 30))
        assert last.recv(20).startswith(b"HTTP/1.0 503")
        robot.until(lambda: not overlay.pictures)
        copies.clear()
        robot.ask(camera, message)
        assert not copies


@pytest.mark.parametrize("settings", [{}, {"camera_xyz_m": [0.2, 0.0, 1.0]}])
def test_from_above_things_are_where_they_stand(robot, tmp_path, settings):
    values = {"obstacles": True, "detections_3d": True, "depth": True, "view_port": free_port()}
    values |= settings and settings | {"camera_rpy_deg": [0.0, 15.0, 0.0]}
    robot.host(UNWATCHED | values | {"model": colour_detector(tmp_path)})
    drivers = Drivers(robot.node, CAMERA)
    shot = CAMERA.render([Thing(4, 8)], pose=(5, 5, np.pi / 2))  # It is 3 m ahead, and 1 m left.

    def send():
        drivers.send(replace(shot, stamp_ns=time.time_ns()))

    def found():
        above = watched(values["view_port"])[0]["above"]
        return above["objects"] and "seen" in dict(above["clouds"]) and above

    above = robot.until(found, send, 0.1)
    assert above["objects"][0]["at_m"] == pytest.approx([3, 1], abs=0.3)
    assert lies_at(dict(above["clouds"])["seen"], (3, 1))


@pytest.mark.parametrize("obstacles", [False, True])
def test_so_are_a_turned_lidars_points_and_marks(robot, tmp_path, obstacles):
    values = {"lidar": True, "obstacles": obstacles, "view_port": free_port()}
    robot.host(UNWATCHED | values | {"model": colour_detector(tmp_path)})
    lidar = Lidar(rings_deg=(0,), xyz_m=(0.3, 0.0, 0.3), rpy_deg=(0, 0, 90))
    latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
    mount = TFMessage(transforms=[transform_message(lidar.mount, 0)])
    robot.camera("/tf_static", TFMessage, latched).publish(mount)
    scans = robot.camera("lidar", LaserScan)

    def send():
        scans.publish(lidar.render([Thing(3, 1)], stamp_ns=time.time_ns()).message())

    clouds = robot.until(lambda: watched(values["view_port"])[0]["above"]["clouds"], send, 0.1)
    for kind in ["lidar"] + ["seen"] * obstacles:
        assert lies_at(dict(clouds)[kind], (3, 1))


def test_the_compressed_overlay_is_small_and_slow(robot, tmp_path):
    limits = {"overlay_max_px": 80, "overlay_rate_hz": 0.1}
    robot.host(UNWATCHED | limits | {"model": colour_detector(tmp_path)})
    heard = robot.heard("overlay/compressed", CompressedImage)
    robot.until(lambda: robot.node.count_publishers(f"{robot.namespace}/overlay/compressed"))
    camera, message, began_s = robot.camera(), image_message(SHOT.picture), time.monotonic()
    headers = []
    while len(headers) < 10 or not heard:
        headers.append(robot.ask(camera, message).header)
    assert len(heard) <= 1 + (time.monotonic() - began_s) // 10
    assert heard[0].format == "bgr8; jpeg compressed bgr8" and heard[0].header.frame_id
    assert decoded(heard[0].data).shape == (64, 80, 3)


@pytest.mark.parametrize("detector", [True, False])
def test_every_live_picture_is_masked(robot, tmp_path, detector):
    """Nobody is published, every other frame is predicted, and the floor's model sees no people."""
    values = {"models": ["floor"], "floor.model": floor_model(tmp_path), "view_port": free_port()}
    if detector:
        values |= {"models": ["floor", "boxes"], "boxes.model": colour_detector(tmp_path)}
        values |= {"boxes.classes": ["pallet"], "track": True, "infer_every": 2}
    robot.host(UNWATCHED | values | {"mask_people": True})
    camera, message, pictures = robot.camera(), image_message(SHOT.picture), {}
    raw = {name: robot.heard(f"{name}/overlay", Image) for name in values["models"]}
    small = {name: robot.heard(f"{name}/overlay/compressed", CompressedImage) for name in raw}

    def send():
        message.header.stamp.sec, message.header.stamp.nanosec = divmod(time.time_ns(), 10**9)
        camera.publish(message)
        pictures.update(watched(values["view_port"])[1])

    heard = [*raw.values(), *small.values()]
    robot.until(lambda: min(map(len, heard)) > 3 and len(pictures) == len(raw), send, 0.05)
    for name in raw:
        shown = [np.reshape(each.data, SHOT.picture.shape) for each in raw[name]]
        shown += [pictures[name], *(decoded(each.data) for each in small[name])]
        for picture in shown:
            assert np.abs(np.median(picture[SHOT.shown == 0], 0) - GREY).max() < 8
        assert (min(picture[0, -1].max() for picture in shown) < 60) == detector  # The sky.
    if not detector:
        assert "gives no boxes" in robot.status("postprocess", meanwhile=send).message


def test_the_demo_shows_a_robot_that_sees_and_ends_quietly(robot):
    command = [sys.executable, ROOT / "tools/live_demo.py", "--port", str(port := free_port())]

    def sees():
        with suppress(ConnectionError):
            state, pictures = watched(port)
            return state["seeing"] and state["heat"] and pictures

    robot.start(command, stdout=subprocess.DEVNULL).until(sees)
    assert robot.interrupt() == 0
    # Cyclone DDS says this itself, whenever discovery is kept on localhost.
    assert not [line for line in robot.log.splitlines() if "not multicast-capable" not in line]
