"""A quantized model's folder."""

import hashlib
import json
import os
from dataclasses import asdict, replace
from pathlib import Path

import onnx
import yaml

from amr_trt.core.errors import UserError
from amr_trt.core.output import OutFolder
from amr_trt.model.description import Model
from amr_trt.model.labels import LABEL_SETS
from amr_trt.model.manifest import VERSION, is_manifest, read_manifest
from amr_trt.optimize.quantize.run import FORMAT_VERSION, Quantized
from amr_trt.pipeline.variants import registered_variant
from amr_trt.tasks.boxes.prompted import PromptedBoxes

MANIFEST, GRAPH, REPORT, HELD_OUT, FAMILY = FILES = (
    "model.yaml",
    "model.onnx",
    "report.json",
    "held_out.json",
    "family.py",
)


def out_folder(folder: Path, original: str, overwrite: bool) -> OutFolder:
    """To be entered before the work, which takes minutes."""
    files = [path] if (path := Path(original).expanduser()).is_file() else []
    if files and is_manifest(path):
        files.append(path.parent / read_manifest(path).source)
    if any(folder.resolve() in (file.parent.resolve(), file.resolve().parent) for file in files):
        raise UserError(f"{folder} holds the original model. Give `--out` a folder of its own.")
    return OutFolder(folder, FILES, overwrite)


def registered(original: Model, overwrite: bool) -> OutFolder:
    """Where the nodes look for its variant."""
    folder = registered_variant(original).parent
    if os.path.exists(folder / MANIFEST) and not overwrite:
        raise UserError(f"{original.name} has a variant in {folder} already. Add `--overwrite`.")
    return OutFolder(folder, FILES, overwrite, "AMR_TRT_STATE")


def store(folder: OutFolder, model: Model, outcome: Quantized) -> None:
    family, (code, _, class_name) = model.family, model.family.rpartition(":")
    if code.endswith(".py"):  # It goes along, so that the folder can be copied to a robot.
        family = f"{FAMILY}:{class_name}"
    if isinstance(model.task, PromptedBoxes):
        graph = onnx.load_from_string(outcome.graph)
        onnx.helper.set_model_props(graph, model.task.metadata())
        outcome = replace(outcome, graph=graph.SerializeToString())
    contents = {
        MANIFEST: _manifest(model, family, outcome).encode(),
        GRAPH: outcome.graph,
        REPORT: json.dumps(outcome.report, indent=2).encode() + b"\n",
    }
    if outcome.held_out:
        labels = {"info": {"format_version": FORMAT_VERSION}, **outcome.held_out}
        contents[HELD_OUT] = json.dumps(labels).encode() + b"\n"
    for name, content in contents.items():
        folder.write(name, content)
    if family != model.family:
        folder.copy(Path(code), FAMILY)
    folder.commit(outdated=[HELD_OUT])  # An earlier model's.


def _manifest(model: Model, family: str, outcome: Quantized) -> str:
    named = [name for name, labels in LABEL_SETS.items() if labels == model.labels]
    labels = named[0] if named else model.labels
    content = {
        "version": VERSION,
        "source": GRAPH,
        "sha256": hashlib.sha256(outcome.graph).hexdigest(),
        "family": family,
        "preprocess": asdict(model.picture.preprocess),
        **({"prompts": model.prompts} if model.prompts else {"labels": labels}),
        "accuracy": outcome.report["accuracy"],
    }
    return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True)
