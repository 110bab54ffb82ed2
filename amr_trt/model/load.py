"""From what a user calls a model (a name, a manifest or an ONNX file) to its description."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from amr_trt.core.errors import UserError, suggest
from amr_trt.core.files import shipped_folder
from amr_trt.core.options import read_yaml
from amr_trt.core.sensor import Sensor
from amr_trt.model import floor, owlvit
from amr_trt.model.clues import Clues
from amr_trt.model.description import EngineFacts, Model
from amr_trt.model.families import FAMILIES
from amr_trt.model.family import FLOOR_FAMILY, OWLVIT, OwlVitFamily
from amr_trt.model.fetch import checked_sha256, downloads, fetch
from amr_trt.model.labels import check_order
from amr_trt.model.manifest import Manifest, is_manifest, manifest_beside, read_manifest
from amr_trt.model.reading import BuildGraph, GraphFile, GraphSummary
from amr_trt.model.recognise import recognise
from amr_trt.model.trust import ANYTHING, Trust
from amr_trt.sensors.camera.input import Preprocess
from amr_trt.sensors.camera.sensor import CameraSensor

DEFAULT_MODEL = "detr-resnet-50"
ENGINE_SUFFIXES = (".engine", ".plan", ".trt")

# From an engine's file, its hash and the input size that is wanted.
InspectEngine = Callable[[Path, str, tuple[int, int] | None], EngineFacts]

log = logging.getLogger(__name__)


def load_model(
    name: str,
    inspect_engine: InspectEngine | None = None,
    trust: Trust = ANYTHING,
    perform: Callable[[Callable[[], Any]], Any] = lambda call: call(),
    prompts: Sequence[str] = (),
) -> Model:
    """`inspect_engine` comes from a back end that can open a built engine. `perform` makes the
    calls that hold the GIL for long, which pickle."""
    path = locate(name)
    if trust and not is_manifest(path):
        raise UserError(
            f"{path} is not a manifest, and no other file loads in an update or with keys. "
            "Write one for it."
        )
    if is_manifest(path):
        manifest: Manifest | None = (named := read_manifest(path, trust))
        source, sha256 = fetch(named), named.sha256
    else:
        source, sha256 = path, checked_sha256(path)
        manifest = manifest_beside(path, sha256) or shipped_manifest(sha256)
    fetched = downloads(manifest, source) if manifest and is_manifest(path) else {}
    if manifest and manifest.family == OWLVIT:
        own = manifest if is_manifest(path) else replace(manifest, source=str(source.absolute()))
        tower = _text_tower(own, source, trust, fetched)
        manifest = replace(manifest, reader=OwlVitFamily(manifest.prompts, tower))
    is_engine = source.suffix.lower() in ENGINE_SUFFIXES
    if is_engine:
        trust.allow_code(f"{source}, a built engine,")
        facts = _engine_facts(source, sha256, manifest, inspect_engine)
        summary = GraphSummary(facts, Clues(facts.metadata), sha256)
        read_graph = partial(_no_graph, source)
    else:
        file = _graph_file(source, manifest, sha256 if trust else "")
        summary = perform(file.summary)
        read_graph = partial(perform, partial(file.serialized, summary.graph_sha256))
    facts, clues = summary.facts, summary.clues
    at_fault = manifest.path if manifest else path
    family, reader = recognise(facts, clues, at_fault, manifest)
    task = reader.task(facts, manifest.labels if manifest else ())
    if manifest:
        _check_orders(task.labels, manifest, clues.names, source)
    if "NonMaxSuppression" in clues.operators:
        log.warning(
            "%s has its own score limit and NMS, fixed at export, so `iou` and a lower `score` "
            "do nothing. Export it without NMS to set them here.",
            path.name,
        )
    preprocess = manifest.preprocess if manifest else FAMILIES.get(family, reader).preprocess
    if summary.grey:
        preprocess = _for_grey(preprocess, at_fault)
    if manifest is None:
        log.info(
            "%s has no manifest. Its outputs fit the %s family, so assuming %s.",
            *(path.name, family, preprocess),
        )
    return Model(
        # `quantize` calls every model so.
        path.absolute().parent.name if path.stem == "model" else path.stem,
        family,
        _whole_sha256(sha256, summary.weights, manifest),
        summary.graph_sha256,
        read_graph,
        reader.input(facts, preprocess),
        facts.outputs,
        task,
        quantized=summary.quantized,
        accuracy=manifest.accuracy if manifest else {},
        engine_path=source if is_engine else None,
        downloads=fetched,
        manifest_sha256=manifest.own_sha256 if manifest else "",
        size_bytes=sum((source.parent / n).stat().st_size for n in (source.name, *summary.weights)),
        file_sha256=sha256,
    ).prompted(prompts, perform)


def sensor_of(name: str, trust: Trust = ANYTHING) -> type[Sensor]:
    """What a model reads, which is known without its weights."""
    path = locate(name)
    return read_manifest(path, trust).sensor if is_manifest(path) else CameraSensor


def takes_prompts(name: str) -> bool:
    """As far as a manifest tells, without its weights or its code."""
    with suppress(UserError):  # Loading it says what is wrong.
        return is_manifest(path := locate(name)) and read_yaml(path).get("family") == OWLVIT
    return False


def locate(name: str) -> Path:
    shipped = _shipped()
    if name in shipped:
        return shipped[name]
    path = Path(name).expanduser()
    if not path.is_file():
        suffixes = (".onnx", ".yaml", ".yml", *ENGINE_SUFFIXES)
        beside = [str(p) for p in sorted(path.parent.glob("*")) if p.suffix in suffixes]
        where = "" if path.is_absolute() else f" in {os.path.realpath('.')}"
        raise UserError(
            f"The model `{name}` is neither a file{where} nor the name of one of ours. "
            + suggest(name, [*shipped, *beside])
        )
    return path


def needs_tensorrt(engine: Path) -> UserError:
    return UserError(
        f"{engine} is a built TensorRT engine, which only the `tensorrt` back end runs. "
        "An ONNX file is needed here: give the one that it was built from."
    )


def _check_orders(
    labels: tuple[str, ...], manifest: Manifest, names: tuple[str, ...], source: Path
) -> None:
    """Against the other places where a model names its classes."""
    for tensor, given in manifest.heads.items():
        check_order(given, names, f"{manifest.path}: `heads.{tensor}`")
    if manifest.source.endswith(".safetensors") and manifest.family == "detr":
        from amr_trt.model.detr.config import class_names

        own = class_names(source.with_name("config.json"))
        check_order(labels, own, f"{manifest.path}: `labels`")


def _for_grey(preprocess: Preprocess, path: Path) -> Preprocess:
    if len(set(preprocess.mean)) > 1 or len(set(preprocess.std)) > 1:
        raise UserError(
            f"{path} takes one grey channel, but its `preprocess.mean` or `preprocess.std` differs "
            "between three. Give one number for each in a manifest."
        )
    return replace(preprocess, channels="rgb")  # Its graph now starts by making grey of that.


def _whole_sha256(sha256: str, weights: Mapping[str, str], manifest: Manifest | None) -> str:
    """A model in one file has that file's hash."""
    if manifest and manifest.weights_sha256 not in ({}, weights):
        raise UserError(
            f"{manifest.path}: `weights_sha256` does not fit the files that hold the model's "
            f"weights, which are {json.dumps(weights)}. Restore them, or correct it."
        )
    others = [*weights.values(), *map(str, manifest.floor_head if manifest else ())]
    return hashlib.sha256(" ".join([sha256, *others]).encode()).hexdigest() if others else sha256


def _shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("models").glob("*.yaml"))}


def shipped_manifest(sha256: str) -> Manifest | None:
    """A user's own copy of one of our models needs no manifest, and no download."""
    ours = (path for path in _shipped().values() if sha256.encode() in path.read_bytes())
    return next(map(read_manifest, ours), None)


def _no_graph(engine: Path) -> bytes:
    raise UserError(
        f"{engine} is a built TensorRT engine, and an ONNX file is needed here. "
        "Give the one that it was built from."
    )


def _engine_facts(
    engine: Path, sha256: str, manifest: Manifest | None, inspect: InspectEngine | None
) -> EngineFacts:
    if inspect is None:
        raise needs_tensorrt(engine)
    facts = inspect(engine, sha256, manifest.input_size if manifest else None)
    if manifest and manifest.input_size not in (None, facts.input_size):
        width, height = facts.input_size
        raise UserError(
            f"{manifest.path}: {engine.name} takes {width}x{height}. "
            "Correct or remove `input_size`."
        )
    return facts


def _graph_file(source: Path, manifest: Manifest | None, sha256: str) -> GraphFile:
    size = manifest.input_size if manifest else None
    if manifest is None or not manifest.source.endswith(".safetensors"):
        takes_picture = manifest is None or manifest.sensor is CameraSensor
        return GraphFile(source, size, None, sha256, takes_picture)
    if size is None or not (build := _builder(manifest, source)):
        raise UserError(
            f"{manifest.path}: a safetensors `source` needs an `input_size`, and `family: detr`, "
            "`owlvit` or `floor`. Export any other family to ONNX."
        )
    return GraphFile(source, size, build, sha256)


def _builder(manifest: Manifest, source: Path) -> BuildGraph | None:
    """Of the families whose graph we make from a checkpoint."""
    if manifest.family == OWLVIT:
        return owlvit.build_graph
    if manifest.family == FLOOR_FAMILY:
        return partial(floor.build_graph, manifest.floor_head)
    if manifest.family != "detr":
        return None
    from amr_trt.model.detr.graph import build_graph

    if not (source.with_name("config.json").exists() or shipped_manifest(manifest.sha256)):
        log.warning("%s has no config.json beside it, so assuming 8 heads and no dilation.", source)
    return build_graph


def _text_tower(
    manifest: Manifest, source: Path, trust: Trust, fetched: dict[Path, Path]
) -> owlvit.TextTower | None:
    """Its tokenizer lies beside the `source`. What is downloaded is added to `fetched`."""
    if not manifest.source.endswith(".safetensors"):
        return None
    if manifest.tokenizer_sha256.keys() != set(owlvit.TOKENIZER_FILES):
        raise UserError(
            f"{manifest.path}: `tokenizer_sha256` needs the hashes of "
            f"{' and '.join(owlvit.TOKENIZER_FILES)}, which lie beside the `source`. Add them."
        )
    files = [source]
    for name in owlvit.TOKENIZER_FILES:
        beside = os.path.join(os.path.dirname(manifest.source), name)
        trust.confine(manifest.path.parent / beside, f"{manifest.path}: {name}")
        part = replace(manifest, source=beside, sha256=manifest.tokenizer_sha256[name])
        try:
            files.append(fetch(part))
        except UserError as error:
            raise UserError(str(error).replace("`sha256`", "`tokenizer_sha256`")) from None
        fetched |= downloads(part, files[-1])
    return owlvit.TextTower.of(*(file.absolute() for file in files))
