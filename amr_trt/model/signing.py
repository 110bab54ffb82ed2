"""Signing a manifest. None of its code runs, since the private key is at hand."""

from pathlib import Path

from amr_trt.core.errors import UserError
from amr_trt.core.options import read_small, read_yaml
from amr_trt.model.family import family_file
from amr_trt.model.fetch import checked_sha256
from amr_trt.model.manifest import is_manifest
from amr_trt.model.signature import write_signature


def sign(manifest: Path, private_key: Path) -> Path:
    """The manifest's own `sha256` vouches for the weights."""
    if not is_manifest(manifest):
        raise UserError(f"{manifest} is not a manifest. Write one for it, and sign that .yaml.")
    contents = {"manifest": read_small(manifest)}
    given = read_yaml(manifest, contents["manifest"])
    for key in ("source", "sha256", "family"):
        if not isinstance(given.get(key), str):
            raise UserError(f"{manifest} has no `{key}` as text. See docs/models.md.")
    if "://" not in given["source"]:
        source = manifest.parent / given["source"]
        if (found := checked_sha256(source)) != given["sha256"].lower():
            raise UserError(f"{manifest}: {source} has the hash {found}. Correct `sha256`.")
    if code := family_file(given["family"], manifest):
        contents["family"] = read_small(code)
    return write_signature(manifest, contents, private_key)
