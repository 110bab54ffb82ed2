"""Each page's `amr-trt` commands, in order, on a tiny model and data under the names they use."""

import shutil
import sys

import cv2
import pytest
from diagnostic_msgs.msg import DiagnosticArray

from amr_trt.cli.main import Parser, main, module_of
from amr_trt.model.load import DEFAULT_MODEL
from amr_trt.power.sim.tree import MODES, conf_of
from replay import drives
from replay.test_lidars import lidar_bag
from support import calibration
from support.bags import image_entries, write_bag, write_mcap
from support.detector import square_detector, square_pictures
from support.manual import PAGES, blocks, commands
from support.robot import Robot
from support.scenes import Camera

# These take minutes, or need a board or a robot, and have tests of their own.
ONLY_PARSED = {"bench", "doctor", "health", "power", "--live", "owlvit", "teach-floor"}
NEED_A_GPU = {"build", "tune", "profile"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")

    def place(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    model = square_detector(folder, "my_model")
    for name in ("old", "new", "candidate", "models/pallets", "models/v2/people"):
        shutil.copy(model, place(f"{name}.yaml"))
    for name in ("best.onnx", "yolox_nano.onnx"):
        shutil.copy(folder / "my_model.onnx", place(name))
    shutil.copy(drives.colour_detector(folder), place("pallets.yaml"))
    drives.floor_model(folder)
    write_mcap(place("rgbd.mcap"), drives.entries(drives.shots()))
    tags = [(0, calibration.lying(1.8, 0.2)), (1, calibration.lying(2.2, -0.3))]
    poses = calibration.drive((0, 15), (0.6, -30), steps=3)
    write_mcap(place("floor_tag.mcap"), calibration.recording(Camera(), tags=tags))
    write_mcap(place("tag_drive.mcap"), calibration.recording(Camera(), poses, None, tags, poses))

    # The gate of `quantize` judges half of them, and wants 50 objects there.
    pictures, labels = square_pictures(folder, count=24, squares=6)
    for name, coco in (("images", "instances.json"), ("val", "val.json")):
        shutil.copytree(pictures, place(name))
        place(coco).write_text(labels.read_text())
    frames = [cv2.imread(str(path)) for path in sorted(pictures.iterdir())]
    cv2.imwrite(str(place("photo.jpg")), frames[0])
    size, codec = frames[0].shape[1::-1], cv2.VideoWriter_fourcc(*"mp4v")
    video = cv2.VideoWriter(str(place("my_video.mp4")), codec, 10, size)
    video.write(frames[0])
    video.release()
    next(lidar_bag(place("lidar")).glob("*.mcap")).rename(place("lidar.mcap"))
    for name in ("dock", "bags/dock", "incidents/incident_20260301T101500.000000Z"):
        write_mcap(place(f"{name}.mcap"), image_entries(frames))
    for name in ("drive", "bags/aisle"):
        write_bag(place(name), image_entries(frames, "/front/image_raw", period_ns=4 * 10**9))

    place("suite.yaml").write_text(next(b for b in blocks("replay.md", "yaml") if "bags:" in b))
    place("robot.yaml").write_text(f"/**/inference: {{ros__parameters: {{model: {model}}}}}")
    place("nvpmodel.conf").write_text(conf_of(MODES))
    place("det.txt").write_text("1,-1,10,10,20,40,0.9\n2,-1,12,10,20,40,0.9\n")
    return folder


def start(robot, words):
    """A command that runs until Ctrl-C. It is up once it reports."""
    heard = robot.heard("/diagnostics", DiagnosticArray)
    robot.start([sys.executable, "-m", "amr_trt", *words], cwd=".")
    robot.until(lambda: heard)
    return robot


def starts_a_node(name, *words):
    return name == "run" or (name == "watchdog" and "--simulate" not in words)


def pages():
    """`build --config` reads its file through ROS, and `init` looks for a robot."""
    for page in PAGES:
        if (found := commands(page, "amr-trt")) and not page.startswith("tutorial"):
            with_node = any(
                starts_a_node(*c) or c[0] == "init" or (c[0] == "build" and "--config" in c)
                for c in found
            )
            yield pytest.param(page, marks=[pytest.mark.node] if with_node else [])


@pytest.mark.parametrize("page", list(pages()))
def test_a_pages_commands_run(page, files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setenv("AMR_TRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name, *words in commands(page, "amr-trt"):
        module_of(name).add_arguments(parser := Parser(allow_abbrev=False))
        given = vars(parser.parse_args(words))
        if ONLY_PARSED & {name, *words} or "$" in "".join(words):
            continue
        if name == "init" and not (given["bag"] or given["model"]):  # It needs a robot.
            continue
        if name == "track" and words[0].startswith("results/"):
            assert main(["replay", "dock.mcap", "--model", "old.yaml", "--out", "results"]) == 0
        if (
            name in ("run", "detect", "replay", "quantize")
            and given.get("model", DEFAULT_MODEL) == DEFAULT_MODEL
        ):
            at = [*words, "--ros-args"].index("--ros-args")
            words[at:at] = "--model", "my_model.yaml"
        if starts_a_node(name, *words):
            if name == "watchdog":
                words = ["--root", str(tmp_path), *words]
            with Robot() as robot:
                assert start(robot, [name, *words]).interrupt() == 0, robot.log
            continue
        code, said = main([name, *words]), capsys.readouterr()
        if name in NEED_A_GPU or (name == "compare" and "--reference" not in words):
            assert code == 2 and "GPU" in said.err.splitlines()[-1], said
        else:
            assert code == 0, (words, said)


def test_the_manual_is_read():
    """Else a change in how pages show their commands would leave the test above with none."""
    shown = {command[0] for page in PAGES for command in commands(page, "amr-trt")}
    assert shown >= {"run", "replay", "suite", "quantize", "watchdog"}
