"""Looks at a model and a robot, and writes their files."""

import json
import logging
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from amr_trt.core.errors import UserError
from amr_trt.core.options import read_small
from amr_trt.core.output import OutFolder
from amr_trt.model.fetch import checked_sha256
from amr_trt.model.load import DEFAULT_MODEL, locate, shipped_manifest
from amr_trt.model.manifest import is_manifest, paths_beside, read_manifest
from amr_trt.model.reading import GraphFile
from amr_trt.onboarding.files import CONFIG, ChosenModel, RobotFiles
from amr_trt.onboarding.inventory import Inventory, is_sensor
from amr_trt.onboarding.manifest import DraftManifest
from amr_trt.pipeline.backends import load_for
from amr_trt.pipeline.config import PipelineConfig
from amr_trt.scene.footprint import Footprint
from amr_trt.sources.bags.bag import Bag
from amr_trt.sources.files import is_bag

DEFAULT_OUT = Path("robot")

log = logging.getLogger(__name__)


@dataclass
class FirstFiles:
    """`to_do` has each file's open questions. Until it is `ready`, the model cannot load."""

    found: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    to_do: dict[str, list[str]] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)
    ready: bool = True


@dataclass(frozen=True)
class RobotSearch:
    """With no `bag`, it listens to the running robot."""

    bag: Path | None
    topics: Sequence[str]
    namespace: str
    wait_s: float
    outline: Mapping[str, Any]


def initialise(search: RobotSearch, model: str, out: Path | None, overwrite: bool) -> FirstFiles:
    """With no `out`, a manifest goes beside its model, where every command finds it."""
    namespace = f"/{search.namespace.strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[A-Za-z_]\w*)*", namespace, re.ASCII):
        raise UserError(f"`--namespace` is {search.namespace!r}. Give one like /robot.")
    Footprint(search.outline.get("footprint", ""), 1.0)
    report, chosen = FirstFiles(), ChosenModel(DEFAULT_MODEL, ("person",))
    contents: dict[Path, bytes] = {}
    if model:
        chosen = _model(model, out, report, contents)
        report.commands.append(
            shlex.join(["amr-trt", "detect", "photo.jpg", "--model", chosen.name])
        )
    optional = bool(model) and not (search.bag or search.topics)
    if robot := _robot(search, namespace, optional):
        home = out or DEFAULT_OUT
        files = RobotFiles(robot, chosen, namespace, search.outline)
        own = {home / name: content for name, content in files.contents().items()}
        if clash := contents.keys() & own.keys():
            raise UserError(f"Its manifest would be {clash.pop()}. Give the model another name.")
        contents |= own
        report.found += _found(files, robot)
        report.to_do[str(home / CONFIG)] = files.to_do
        report.commands = _commands(robot, home, namespace)
    _write(contents, overwrite)
    report.files = [str(path) for path in contents]
    report.to_do = {file: questions for file, questions in report.to_do.items() if questions}
    return report


def _model(
    name: str, out: Path | None, report: FirstFiles, contents: dict[Path, bytes]
) -> ChosenModel:
    path = locate(name)
    if not str(path.absolute()).isprintable():
        raise UserError(f"{path.absolute()} cannot be written in YAML. Give it a plainer name.")
    if is_manifest(path):
        return _loaded(_portable(path) if path.name == Path(name).name else name, report)
    sha256, manifest = checked_sha256(path), (out or path.parent) / f"{path.stem}.yaml"
    if renewed := _renewed(manifest, path, sha256):
        contents[manifest], chosen = renewed
        report.found.append(f"{manifest} gets the new hash of {name}, and keeps your answers.")
        return chosen
    for place in dict.fromkeys((manifest.with_name(path.name), path)):
        for own in paths_beside(place, sha256):  # It may hold the user's answers.
            report.found.append(f"{own} describes {name} already, and stays as it is.")
            return _loaded(_portable(own), report)
    source = os.path.relpath(path.parent.resolve() / path.name, manifest.parent.resolve())
    if manifest.is_file():
        contents[old := manifest.with_suffix(".yaml.old")] = read_small(manifest)
        report.found.append(f"{manifest} does not fit {name}, so it is kept as {old}.")
    if ours := shipped_manifest(sha256):
        text, quoted = ours.path.read_text(), json.dumps(source, ensure_ascii=False)
        contents[manifest] = text.replace(f"source: {ours.source}", f"source: {quoted}").encode()
        return _loaded(str(path), report)._replace(name=_portable(manifest))
    draft = DraftManifest(path, source, sha256)
    contents[manifest], report.to_do[str(manifest)] = draft.encoded(), draft.to_do
    report.ready = draft.complete
    return ChosenModel(_portable(manifest), draft.labels)


def _portable(path: Path) -> str:
    """From the working folder if it lies there, so that a copy of that runs its own model."""
    whole = Path(os.path.abspath(path))
    return str(whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole)


def _renewed(manifest: Path, model: Path, sha256: str) -> tuple[bytes, ChosenModel] | None:
    """The manifest of an earlier export with the new hash, unless the new file contradicts it."""
    with suppress(UserError, OSError):
        old = read_manifest(manifest, named=False)
        if old.sha256 == sha256 or old.accuracy or not model.samefile(manifest.parent / old.source):
            return None
        text = re.sub(old.sha256.encode(), sha256.encode(), read_small(manifest), flags=re.I)
        with tempfile.NamedTemporaryFile(suffix=".yaml", prefix=".", dir=manifest.parent) as trial:
            Path(trial.name).write_bytes(text)
            chosen = _loaded(trial.name, outcome := FirstFiles())
        if outcome.ready:
            names = GraphFile(model, old.input_size, None).summary().clues.names
            if not names or chosen.labels in (None, names):
                return text, chosen._replace(name=_portable(manifest))
    return None


def _loaded(name: str, report: FirstFiles) -> ChosenModel:
    config = PipelineConfig.stated({"model": name})
    try:
        task = load_for(config, config.models[0]).task
    except UserError as error:
        report.ready, report.to_do[name] = False, [str(error)]
        return ChosenModel(name, ())
    return ChosenModel(name, task.labels if task.has_boxes else None)


def _robot(search: RobotSearch, namespace: str, optional: bool) -> Inventory | None:
    if search.bag and not is_bag(search.bag):
        raise UserError(
            f"{search.bag} is not a bag. Give a .mcap, .db3 or .bag file or their folder, or "
            "nothing, to listen to the running robot. A model goes after `--model`."
        )
    robot = (
        _recorded(search.bag, search.topics, namespace)
        if search.bag
        else _live(search, namespace, optional)
    )
    if robot and robot.cameras:
        return robot
    unused = "".join(f" {topic}: {why}" for topic, why in robot.left_out.items()) if robot else ""
    problem = "No camera publishes pictures. Check that it runs, and ROS_DOMAIN_ID, or give a bag."
    if not optional:
        problem = f"{search.bag} holds no camera's pictures." if search.bag else problem
        raise UserError(f"{problem}{unused:.600}")
    log.info("No camera is running, so only the model is described. Give a bag for a config too.")
    return None


def _recorded(path: Path, topics: Sequence[str], namespace: str) -> Inventory:
    robot = Inventory(bag := Bag(path), topics, namespace)
    if bag.cut_off:
        log.warning("%s Its readable messages are used.", bag.cut_off)
    return robot


def _live(search: RobotSearch, namespace: str, optional: bool) -> Inventory | None:
    """Through a bag, so that both are read by the same rules."""
    try:
        from amr_trt.ros.probes.snapshot import record_snapshot
    except ModuleNotFoundError:
        if optional:
            return None
        raise
    with tempfile.TemporaryDirectory(prefix="amr_trt_init_") as folder:
        path, chosen = Path(folder, "live.mcap"), [f"/{t.lstrip('/')}" for t in search.topics]
        silent, simulated = record_snapshot(path, is_sensor, chosen, search.wait_s)
        robot = Inventory(Bag(path), search.topics, namespace)
    robot.simulated = simulated
    for topic in silent:
        robot.left_out[topic] = f"Nothing came in {search.wait_s:g} s."
    if silent:
        robot.to_do.append(
            f"Nothing came on {', '.join(silent)}. If you need them, run `amr-trt doctor`, or try "
            "a longer `--wait`."
        )
    return robot


def _found(files: RobotFiles, robot: Inventory) -> Iterator[str]:
    for name, camera in files.cameras.items():
        width, height = camera.image.size
        depth = f"depth from {camera.depth_topic}" if camera.depth_topic else "no depth"
        yield f"Camera{name and ' '}{name}: {camera.image.topic}, {width}x{height}, with {depth}"
    for name, lidar in files.lidars.items():
        yield f"Lidar{name and ' '}{name}: {lidar.topic}, a {lidar.type.rpartition('/')[2]}"
    base, odom = (frame or "not found" for frame in (robot.base_frame, robot.odom_frame))
    yield f"Frames: base {base}, odometry {odom}"


def _commands(robot: Inventory, home: Path, namespace: str) -> list[str]:
    launch = ["ros2", "launch", "amr_trt", "perception.launch.py", f"config:={home / CONFIG}"]
    run = ["amr-trt", "run", "--ros-args", "--params-file", str(home / CONFIG)]
    if namespace:
        launch += [f"namespace:={namespace}"]
        run += ["-r", f"__ns:={namespace}"]
    if (tf := robot.tf_topic) != "/tf":
        launch += [f"tf:={tf}"]
        run += ["-r", f"/tf:={tf}", "-r", f"/tf_static:={tf}_static"]
    if robot.simulated:
        launch += ["use_sim_time:=true"]
        run += ["-p", "use_sim_time:=true"]
    return [f"{shlex.join(launch)}  # with the watchdog", f"{shlex.join(run)}  # or without"]


def _write(contents: dict[Path, bytes], overwrite: bool) -> None:
    """Nothing is written unless all of it may be."""
    places: dict[Path, dict[str, bytes]] = {}
    for path, content in contents.items():
        places.setdefault(Path(os.path.abspath(path.parent)), {})[path.name] = content
    with ExitStack() as stack:
        folders = {p: stack.enter_context(OutFolder(p, places[p], overwrite)) for p in places}
        for place, folder in folders.items():
            for name, content in places[place].items():
                folder.write(name, content)
        for folder in folders.values():
            folder.commit()
