"""A user's own engine file. This loads no GPU library."""

import hashlib
import json
from pathlib import Path

from amr_trt.core.errors import UserError
from amr_trt.engines.plans import CachedPlan, PlanKey
from amr_trt.engines.recipe import Recipe

_MAGIC, _VERSION_AT = (b"ftrt", b"vtrt"), 24


def read_engine(path: Path, sha256: str = "") -> tuple[bytes, dict[str, str]]:
    """The plan, and the metadata that Ultralytics puts before it, as its ONNX files have it."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if sha256 and hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{path} changed while it was loading. Start again.")
    end = 4 + int.from_bytes(content[:4], "little")
    if content[4:5] != b"{":
        return content, {}
    try:
        metadata = json.loads(content[4:end])
        if isinstance(names := metadata.get("names"), dict):
            metadata["names"] = {int(number): name for number, name in names.items()}
    except ValueError:
        raise UserError(f"{path} starts with damaged metadata. Export or copy it again.") from None
    return content[end:], {key: str(value) for key, value in metadata.items()}


def refusal(path: Path, plan: bytes, running: str, reason: str) -> UserError:
    """Why TensorRT would not load it. `running` is a name and a version."""
    again = "Build it again on this machine, or give the ONNX file instead."
    if plan[:4] in _MAGIC and len(plan) > _VERSION_AT + 3:
        built = [str(number) for number in plan[_VERSION_AT : _VERSION_AT + 3]]
        if built != running.split()[-1].split(".")[:3]:
            version = ".".join(built)
            return UserError(
                f"{path} was built by TensorRT {version}, and this is {running}. {again}"
            )
    elif plan[:4] == b"ptrt":
        return UserError(f"{path} was built by TensorRT before 8.6, and this is {running}. {again}")
    else:
        return UserError(f"{path} is not a TensorRT engine. Export or copy it again.")
    return UserError(
        f"{running} cannot load {path}: {reason} It may be damaged, be for another GPU, or need "
        f"`plugins`. {again}"
    )


class OwnPlan(CachedPlan):
    """Stands where a cached plan would, and is never rebuilt."""

    def __init__(self, path: Path, key: PlanKey, recipe: Recipe) -> None:
        loading = Recipe(plugins=recipe.plugins, dla_core=recipe.dla_core)
        if loading.unusual() != recipe.unusual():
            raise UserError(
                f"{path} is built already, so of the builder's settings only `plugins` and "
                "`dla_core` apply. Remove the others, or give the ONNX file."
            )
        super().__init__(path.stem, key, lambda _: b"", recipe)
        self.path = path

    def get(self, refused: tuple[bytes, str] | None = None) -> bytes:
        if refused:
            raise refusal(self.path, refused[0], self.key.tensorrt, refused[1])
        return read_engine(self.path, self.key.graph_sha256)[0]
