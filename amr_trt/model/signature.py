"""Ed25519 keys, and the file beside a manifest that vouches for it and for its family's code."""

import base64
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from amr_trt.core.errors import UserError
from amr_trt.core.files import atomic_write
from amr_trt.core.options import read_small

FORMAT = 1
_PEM = serialization.Encoding.PEM

Hashes = dict[str, str]  # Of the `manifest`, and of its `family` where that is a file.


def signature_path(manifest: Path) -> Path:
    return manifest.with_name(f"{manifest.name}.sig")


def make_keys(private: Path) -> Path:
    """Returns where the public one is."""
    key, public = Ed25519PrivateKey.generate(), private.with_name(f"{private.name}.pub")
    for path in filter(os.path.lexists, (private, public)):
        raise UserError(f"{path} exists, and a lost key cannot be made again. Give another name.")
    secret = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    shown = key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    try:
        for path, content, mode in ((private, secret, 0o600), (public, shown, 0o644)):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give another place.") from None
    return public


def write_signature(manifest: Path, contents: dict[str, bytes], private: Path) -> Path:
    try:
        key: object = serialization.load_pem_private_key(read_small(private), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise UserError(
            f"{private} is not an Ed25519 private key in PEM, with no password. "
            "`amr-trt sign --new-key FILE` makes one."
        )
    hashes = {part: hashlib.sha256(content).hexdigest() for part, content in contents.items()}
    signature = base64.b64encode(key.sign(_message(hashes))).decode()
    text = json.dumps({"format": FORMAT, "sha256": hashes, "signature": signature}, indent=2)
    path = signature_path(manifest)
    try:
        with atomic_write(path) as file:
            file.write(text.encode() + b"\n")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Check the folder.") from None
    return path


def signed_hashes(manifest: Path, keys: Sequence[Path]) -> Hashes:
    """What one of the public `keys` vouches for."""
    trusted, path = [read_public_key(key) for key in keys], signature_path(manifest)
    if not path.is_file():
        raise UserError(
            f"{manifest} is not signed, and `trusted_keys` is set. Run `amr-trt sign` on it, and "
            f"put {path.name} beside it."
        )
    try:
        content = json.loads(read_small(path))
        if content["format"] != FORMAT:
            raise ValueError
        hashes, signature = dict(content["sha256"]), base64.b64decode(content["signature"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"{path} is damaged, or from a later release. Sign again.") from None
    for key in trusted:
        try:
            key.verify(signature, _message(hashes))
        except InvalidSignature:
            continue
        return hashes
    raise UserError(f"{path} was made with none of the `trusted_keys`. Sign with one of them.")


def read_public_key(path: Path) -> Ed25519PublicKey:
    try:
        key: object = serialization.load_pem_public_key(read_small(path))
    except (ValueError, UnsupportedAlgorithm):
        key = None
    except UserError as error:
        raise UserError(f"`trusted_keys`: {error}") from None
    if not isinstance(key, Ed25519PublicKey):
        raise UserError(
            f"`trusted_keys` names {path}, which is not an Ed25519 public key in PEM. "
            "Give the .pub file that `amr-trt sign --new-key` wrote."
        )
    return key


def _message(hashes: Hashes) -> bytes:
    """The prefix keeps a signature that the key made for another purpose from passing."""
    return f"amr_trt manifest {FORMAT}\n{json.dumps(dict(hashes), sort_keys=True)}".encode()
