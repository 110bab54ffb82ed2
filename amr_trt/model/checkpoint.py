"""A checkpoint's tensors, each checked as it is taken, so that a bad file is named and not run."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from amr_trt.core.errors import UserError

Array = NDArray[np.float32]

# DETR with ResNet-101 takes 243 MB, and OWL-ViT 613.
MAX_FILE_BYTES = 1 << 30

_FLOAT_TYPES = ("F16", "F32", "F64")


class Checkpoint:
    """One safetensors file, open for reading. `expected` names its kind of model, for errors."""

    _file: Any  # safetensors' own stubs have no types.

    def __init__(self, path: Path, expected: str) -> None:
        self._path, self._expected = path, expected
        if not path.is_file():
            raise UserError(f"There is no weights file at {path}. Check the manifest's `source`.")
        size_bytes = path.stat().st_size
        if size_bytes > MAX_FILE_BYTES:
            raise self.error(
                f"takes {size_bytes >> 20} MiB, and the limit is {MAX_FILE_BYTES >> 20}"
            )
        try:
            self._file = safe_open(path, framework="numpy")
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error}. Check its permissions.") from error
        except SafetensorError as error:
            raise UserError(
                f"{path} is truncated, or is not a safetensors file ({error}). Download it again."
            ) from error
        self._names = frozenset(self._file.keys())

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def error(self, finding: str) -> UserError:
        """The error for a readable file that is not the model we expect."""
        return UserError(f"{self._path} {finding}. Use the model.safetensors of {self._expected}.")

    def count(self, prefix: str) -> int:
        """The length of the numbered list `prefix.0`, `prefix.1`, …

        It goes by the highest number, so that a gap shows up as a missing tensor and not as a
        shorter model that runs and is wrong.
        """
        pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.")
        numbers = [int(match[1]) for match in map(pattern.match, self._names) if match]
        if not numbers:
            raise self.error(f"has no tensors under `{prefix}`")
        return max(numbers) + 1

    def tensor(self, name: str, *shape: int | None) -> Array:
        """The named tensor as float32. `None` in the shape stands for any length."""
        if name not in self._names:
            raise self.error(f"has no tensor `{name}`")
        header = self._file.get_slice(name)
        found = header.get_shape()
        if len(found) != len(shape) or any(
            length == 0 or wanted not in (None, length)
            for length, wanted in zip(found, shape, strict=True)
        ):
            expected = ", ".join("any" if length is None else str(length) for length in shape)
            raise self.error(f"holds `{name}` with shape {found}, and [{expected}] was expected")
        if header.get_dtype() not in _FLOAT_TYPES:
            raise UserError(
                f"{self._path} holds `{name}` as {header.get_dtype()}. Save the model in float32."
            )
        values = np.asarray(self._file.get_tensor(name), dtype=np.float32)
        if not np.isfinite(values).all():
            raise UserError(
                f"{self._path} holds NaN or infinity in `{name}`. Use an earlier checkpoint."
            )
        return values

    def linear(self, name: str, inputs: int, outputs: int | None) -> tuple[Array, Array]:
        """The `weight` and `bias` for which a linear layer is `x @ weight + bias`."""
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        return weight.T, self.tensor(f"{name}.bias", len(weight))
