"""A manifest's source as a local file whose hash has been checked."""

import hashlib
import logging
import os
import re
from http.client import HTTPException, InvalidURL
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write, cache_folder, refuse_lfs_pointer, sha256_of
from amr_trt.core.redaction import redact, redact_text
from amr_trt.model.manifest import Manifest

MAX_MODEL_BYTES = 2**31 - 1  # Protobuf's own limit.

log = logging.getLogger(__name__)


def checked_sha256(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise UserError(f"{path} is over the 2 GiB limit for models. Use a smaller model.")
        refuse_lfs_pointer(path)
        return sha256_of(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def fetch(manifest: Manifest) -> Path:
    if "://" in manifest.source:
        download = _from_web if re.match("https?://", manifest.source) else _from_hub
        path = download(manifest)
        fix = "Delete that file to download it again, or correct `sha256`."
    else:
        path = manifest.path.parent / manifest.source
        fix = (
            "Restore that file. If you exported it again, correct `sha256`, or run "
            f"`amr-trt init --model {path} --overwrite`."
        )
    try:
        found = checked_sha256(path)
    except UserError as error:
        raise UserError(f"{manifest.path}: `source`: {error}") from None
    if found != manifest.sha256:
        raise UserError(
            f"{manifest.path}: `sha256` is {manifest.sha256[:12]}…, but {path.resolve()} has "
            f"{found}. {fix}"
        )
    return path


def downloads(manifest: Manifest, source: Path) -> dict[Path, Path]:
    """What another machine needs in its cache, and where, to fetch with no network."""
    if "://" not in manifest.source:
        return {}
    place, config = _place(manifest), source.with_name("config.json")
    if manifest.source.startswith("hf://") and source.suffix == ".safetensors" and config.exists():
        return {place: source, place.with_name(config.name): config}
    return {place: source}


def _place(manifest: Manifest) -> Path:
    if manifest.source.startswith("hf://"):
        return Path("models", manifest.sha256, Path(manifest.source).name)
    return Path("models", manifest.sha256 + Path(urlsplit(manifest.source).path).suffix)


def _from_web(manifest: Manifest) -> Path:
    """The hash vouches for the file, so neither the server nor the way to it need be trusted."""
    try:
        path = cache_folder() / _place(manifest)
        if path.exists():
            return path
        log.info("Downloading %s, once.", redact(manifest.source))
        with urlopen(manifest.source, timeout=30) as response, atomic_write(path) as file:
            digest = hashlib.sha256()
            while file.tell() <= MAX_MODEL_BYTES and (chunk := response.read(2**20)):
                file.write(chunk)
                digest.update(chunk)
            if digest.hexdigest() != manifest.sha256:
                raise ValueError("What came does not have the manifest's `sha256`.")
    except (OSError, HTTPException, ValueError) as error:
        raise _not_downloaded(manifest, error) from None
    return path


def _from_hub(manifest: Manifest) -> Path:
    match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)@([\w.-]+)/(.+)", manifest.source)
    if not match:
        raise UserError(
            f"{manifest.path}: `source` is {redact(manifest.source)!r}; "
            "expected a file, an https:// address, or hf://OWNER/NAME@REVISION/FILE."
        )
    if os.path.isfile(copied := cache_folder() / _place(manifest)):  # By `amr-trt build --out`.
        return copied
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
        raise _not_downloaded(manifest, error) from None


def _not_downloaded(manifest: Manifest, error: Exception) -> UserError:
    cause = redact_text((str(error).strip() or type(error).__name__).splitlines()[0])
    if isinstance(error, InvalidURL):  # It quotes the login or the path, with no scheme before it.
        cause = "It is not a valid address."
    return UserError(
        f"{manifest.path}: cannot download `source` {redact(manifest.source)}: {cause} "
        "Check the network, or copy the file here and point `source` at it."
    )
