"""A quantized model's folder."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import yaml

from amr_trt.frames.errors import UserError
from amr_trt.frames.files import atomic_write, check_unused
from amr_trt.model.description import Model
from amr_trt.model.labels import LABEL_SETS
from amr_trt.model.manifest import VERSION, is_manifest, read_manifest
from amr_trt.optimize.quantize.run import FORMAT_VERSION, Outcome

MANIFEST, GRAPH, REPORT, HELD_OUT, FAMILY = FILES = (
    "model.yaml",
    "model.onnx",
    "report.json",
    "held_out.json",
    "family.py",
)


def check_folder(folder: Path, original: str, overwrite: bool) -> None:
    """Before the work, which takes minutes."""
    files = [path] if (path := Path(original).expanduser()).is_file() else []
    if files and is_manifest(path):
        files.append(path.parent / read_manifest(path).source)
    if any(folder.resolve() in (file.parent.resolve(), file.resolve().parent) for file in files):
        raise UserError(f"{folder} holds the original model. Give `--out` a folder of its own.")
    check_unused(folder, FILES, overwrite)


def store(folder: Path, model: Model, outcome: Outcome) -> None:
    """No file is replaced until all are written. The manifest goes last, and names the graph."""
    family, (code, _, class_name) = model.family, model.family.rpartition(":")
    if code.endswith(".py"):  # It goes along, so that the folder can be copied to a robot.
        family = f"{FAMILY}:{class_name}"
    contents = {
        MANIFEST: _manifest(model, family, outcome).encode(),
        GRAPH: outcome.graph,
        REPORT: json.dumps(outcome.report, indent=2).encode() + b"\n",
    }
    if outcome.held_out:
        labels = {"info": {"format_version": FORMAT_VERSION}, **outcome.held_out}
        contents[HELD_OUT] = json.dumps(labels).encode() + b"\n"
    try:
        if family != model.family:
            contents[FAMILY] = Path(code).read_bytes()
        with ExitStack() as stack:
            for name, content in contents.items():
                file = stack.enter_context(atomic_write(folder / name))
                file.write(content)
                file.flush()
        if not outcome.held_out:
            (folder / HELD_OUT).unlink(missing_ok=True)  # It would describe an earlier model.
    except OSError as error:
        raise _unwritable(folder, error) from None


def _manifest(model: Model, family: str, outcome: Outcome) -> str:
    named = [name for name, labels in LABEL_SETS.items() if labels == model.labels]
    content = {
        "version": VERSION,
        "source": GRAPH,
        "sha256": hashlib.sha256(outcome.graph).hexdigest(),
        "family": family,
        "preprocess": asdict(model.preprocess),
        "labels": named[0] if named else model.labels,
        "accuracy": outcome.report["accuracy"],
    }
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)


def _unwritable(folder: Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot write to {folder}: {error.strerror}. Free space, or choose another `--out`."
    )
