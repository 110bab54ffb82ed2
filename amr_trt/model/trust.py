"""What a robot will load: only what is signed, and for an update only what is in one folder."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from amr_trt.core.errors import UserError
from amr_trt.core.options import read_small


@dataclass(frozen=True)
class Trust:
    """By default it lets anything load."""

    keys: tuple[Path, ...] = ()
    folder: Path | None = None

    def __bool__(self) -> bool:
        return bool(self.keys or self.folder)

    def holds(self, path: Path) -> bool:
        """Wherever its links and `..` lead."""
        real = Path(os.path.realpath(path))
        return self.folder is None or real.is_relative_to(os.path.realpath(self.folder))

    def confine(self, path: Path, what: str) -> None:
        if self.folder is None:
            return
        if not self.holds(path):
            raise UserError(f"{what} leads outside `model_folder`, {self.folder}. Copy it there.")
        if not os.path.isfile(path):  # To open a pipe would wait for ever.
            raise UserError(f"{what} is not a file in {self.folder}. Correct it, or copy it there.")

    def allow_code(self, what: str) -> None:
        """Whoever can write to the folder and call a service must not thereby run a program."""
        if self.folder and not self.keys:
            raise UserError(
                f"{what} is code, and an update that is not signed runs none. Set `trusted_keys` "
                "and sign it with `amr-trt sign`, or make it the configured `model`."
            )

    def read(self, manifest: Path, part: str, path: Path) -> bytes:
        """The `manifest` itself or its `family`. Use these bytes, as the file may change."""
        self.confine(path, str(path))
        content = read_small(path)
        if self.keys:
            from amr_trt.model.signature import signed_hashes

            signed = signed_hashes(manifest, self.keys)
            if signed.get(part) != hashlib.sha256(content).hexdigest():
                raise UserError(
                    f"{path} has changed since it was signed, if only in its line endings. "
                    "Copy it again, or sign it again."
                )
        return content


ANYTHING = Trust()
