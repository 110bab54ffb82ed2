"""The manifest that lies beside a bare model, without which it could be read wrongly."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from amr_trt.frames.errors import UserError
from amr_trt.frames.options import read_small, read_yaml
from amr_trt.model.manifest import Manifest, is_manifest, read_manifest

# Other programs list hashes in YAML too, but say nothing of how to read a model.
_OUR_KEYS = ("family", "labels", "heads", "preprocess", "input_size")

log = logging.getLogger(__name__)


def manifest_beside(model: Path, sha256: str) -> Manifest | None:
    """Whichever has the model's hash. One that is faulty is an error, and is never passed over."""
    try:
        found = [read_manifest(path, named=False) for path in paths_beside(model, sha256)]
    except UserError as error:
        raise UserError(f"{model} is read through the manifest beside it. {error}") from None
    for other in found[1:]:
        if _reading(other) != _reading(found[0]):
            raise UserError(
                f"{found[0].path} and {other.path} both have the hash of {model}, and read it "
                "differently. Give the one that you mean as the model."
            )
    if found:
        log.info("Reading %s through its manifest, %s.", model.name, found[0].path.name)
    return found[0] if found else None


def paths_beside(model: Path, sha256: str) -> list[Path]:
    """Of the manifests that have its hash. A link has the neighbours of its target too."""
    folders = [model.parent, *([model.resolve().parent] if model.is_symlink() else [])]
    paths = (path for folder in folders for path in sorted(folder.glob("*")))
    files = (p for p in paths if is_manifest(p) and p.name[0] != "." and os.path.isfile(p))
    return [path for path in files if _describes(path, model, sha256)]


def _describes(path: Path, model: Path, sha256: str) -> bool:
    try:
        content = read_small(path)
    except UserError:
        return False
    text = content.replace(b"\0", b"").lower()  # UTF-16 too.
    has_hash = sha256.encode() in text
    if not has_hash and os.fsencode(model.name).lower() not in text:
        return False
    try:
        given = read_yaml(path, content)
    except UserError:
        if has_hash and any(key.encode() in text for key in _OUR_KEYS):
            raise
        return False
    if "sha256" not in given or not any(key in given for key in _OUR_KEYS):
        return False
    if str(given["sha256"]).lower() == sha256:
        return True
    if given.get("source") == model.name:
        log.warning("%s has another `sha256` than %s now has, so is not used.", path, model)
    return False


def _reading(manifest: Manifest) -> Manifest:
    """Without what has no bearing on the results."""
    verdict = {"passed": manifest.accuracy.get("passed") is not False}
    return replace(manifest, path=Path(), source="", own_sha256="", accuracy=verdict)
