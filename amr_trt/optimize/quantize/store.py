"""A quantized model's folder."""

import hashlib
import json
import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import yaml

from amr_trt.frames.errors import UserError
from amr_trt.frames.files import atomic_write, check_unused
from amr_trt.model.description import Model
from amr_trt.model.labels import LABEL_SETS
from amr_trt.model.manifest import VERSION
from amr_trt.optimize.quantize.run import FORMAT_VERSION, Outcome

MANIFEST, GRAPH, REPORT, HELD_OUT = FILES = (
    "model.yaml",
    "model.onnx",
    "report.json",
    "held_out.json",
)


def check_folder(folder: Path, original: str, overwrite: bool) -> None:
    """Before the work, which takes minutes."""
    if Path(original).expanduser().resolve().parent == folder.resolve() and Path(original).exists():
        raise UserError(f"{folder} holds the original model. Give `--out` a folder of its own.")
    check_unused(folder, FILES, overwrite)
    try:
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise _unwritable(folder, error) from None


def store(folder: Path, model: Model, outcome: Outcome) -> None:
    """No file is replaced until all are written. The manifest goes last, and names the graph."""
    contents = {
        MANIFEST: _manifest(model, outcome).encode(),
        GRAPH: outcome.graph,
        REPORT: json.dumps(outcome.report, indent=2).encode() + b"\n",
    }
    if outcome.held_out:
        labels = {"info": {"format_version": FORMAT_VERSION}, **outcome.held_out}
        contents[HELD_OUT] = json.dumps(labels).encode() + b"\n"
    try:
        with ExitStack() as stack:
            for name, content in contents.items():
                file = stack.enter_context(atomic_write(folder / name))
                file.write(content)
                file.flush()
        if not outcome.held_out:
            (folder / HELD_OUT).unlink(missing_ok=True)  # It would describe an earlier model.
    except OSError as error:
        raise _unwritable(folder, error) from None


def _manifest(model: Model, outcome: Outcome) -> str:
    named = [name for name, labels in LABEL_SETS.items() if labels == model.labels]
    content = {
        "version": VERSION,
        "source": GRAPH,
        "sha256": hashlib.sha256(outcome.graph).hexdigest(),
        "family": model.family,
        "preprocess": asdict(model.preprocess),
        "labels": named[0] if named else model.labels,
        "accuracy": outcome.report["accuracy"],
    }
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)


def _unwritable(folder: Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot write to {folder}: {error.strerror}. Free space, or choose another `--out`."
    )
