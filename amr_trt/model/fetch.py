"""A manifest's source as a local file whose hash has been checked."""

import logging
import re
from pathlib import Path

from amr_trt.frames.errors import UserError
from amr_trt.frames.files import sha256_of
from amr_trt.model.manifest import Manifest

MAX_MODEL_BYTES = 2**31 - 1  # Protobuf's own limit.

log = logging.getLogger(__name__)


def checked_sha256(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise UserError(f"{path} is over the 2 GiB limit for models. Use a smaller model.")
        return sha256_of(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def fetch(manifest: Manifest) -> Path:
    if "://" in manifest.source:
        path, fix = _download(manifest), "Delete that file to download it again"
    else:
        path, fix = manifest.path.parent / manifest.source, "Restore that file"
    try:
        found = checked_sha256(path)
    except UserError as error:
        raise UserError(f"{manifest.path}: `source`: {error}") from None
    if found != manifest.sha256:
        raise UserError(
            f"{manifest.path}: `sha256` is {manifest.sha256[:12]}…, but {path.resolve()} has "
            f"{found}. {fix}, or correct `sha256`."
        )
    return path


def _download(manifest: Manifest) -> Path:
    match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)@([\w.-]+)/(.+)", manifest.source)
    if not match:
        raise UserError(
            f"{manifest.path}: `source` is {manifest.source!r}; "
            "expected a file, or hf://OWNER/NAME@REVISION/FILE."
        )
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, revision, file = match.groups()
    try:
        # A robot may have no network, so a cached copy must not wait for one.
        cached = try_to_load_from_cache(repository, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        log.info("Downloading %s from Hugging Face, once.", repository)
        if file.endswith(".safetensors"):  # Some variants differ only in what this says.
            hf_hub_download(repository, str(Path(file).with_name("config.json")), revision=revision)
        return Path(hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # Its HTTP library, and so its errors, differ between versions.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"{manifest.path}: cannot download `source` {manifest.source}: {cause} "
            "Check the network, or copy the file here and point `source` at it."
        ) from None
