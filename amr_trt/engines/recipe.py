"""How an engine is to be built. This loads no GPU library."""

import json
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from amr_trt.core.errors import UserError
from amr_trt.core.files import sha256_of
from amr_trt.core.options import setting

Shape = tuple[int, ...]
# The key holds the first two by themselves. The others do not change what a plan computes.
_NOT_IN_SETTINGS = ("precision", "optimization_level", "timing_cache", "tuned", "checked")


@dataclass(frozen=True, kw_only=True)
class BuildSettings:
    """One model's own settings for the builder."""

    fp32_layers: tuple[str, ...] = setting((), "The ONNX nodes to keep in FP32. `*` is a wildcard.")
    strongly_typed: bool = setting(False, "Take types from the graph, as TensorRT 11 always does.")
    shapes: tuple[str, ...] = setting(
        (), "For dynamic axes: the least, usual and largest input shape, each as NxCxHxW."
    )
    workspace_mib: int = setting(
        0, "The most scratch memory that a layer may use, or 0 for no limit.", between=(0, 2**20)
    )
    aux_streams: int = setting(
        -1, "The most extra streams that the engine may use, or -1 for no limit.", between=(-1, 32)
    )
    sparsity: str = setting(
        "auto",
        "Whether weights that are pruned 2:4 may use sparse kernels.",
        ("auto", "require", "never"),
    )
    plugins: tuple[str, ...] = setting((), "TensorRT plugin libraries to load.")
    dla_core: int = setting(-1, "The DLA core to run on, or -1 for the GPU.", between=(-1, 7))
    build_route: str = setting("", "TensorRT 11.1's compiler knobs, as -knob=value.")
    timing_cache: bool = setting(True, "Reuse the layer timings of earlier builds.")
    tuned: bool = setting(True, "Use the winner of `amr-trt tune`, if there is one.")
    checked: bool = True  # No user's setting. Only what judges an engine itself turns it off.


@dataclass(frozen=True, kw_only=True)
class Recipe(BuildSettings):
    precision: str = "fp16"
    optimization_level: int = 3
    layer_details: bool = False  # Lets the inspector see precisions.

    @classmethod
    def of(cls, settings: BuildSettings, precision: str, optimization_level: int) -> "Recipe":
        own = {field.name: getattr(settings, field.name) for field in fields(BuildSettings)}
        return cls(**own, precision=precision, optimization_level=optimization_level)

    def changed(self, changes: dict[str, Any]) -> "Recipe":
        """`changes` may have come through JSON, which has no tuples."""
        values = {**vars(self), **changes}
        for key in (key for key, value in values.items() if isinstance(value, list)):
            values[key] = tuple(values[key])
        return Recipe(**values)

    def unusual(self) -> str:
        """For a plan's key: only what is not default, so a new setting outdates no plan."""
        values = {
            key: value
            for key, value in vars(self).items()
            if key not in _NOT_IN_SETTINGS and value != getattr(Recipe, key)
        }
        if self.plugins:
            values["plugins"] = [sha256_of(path) for path in self.plugin_paths()]
        return json.dumps(values, sort_keys=True) if values else ""

    def plugin_paths(self) -> list[Path]:
        paths = [Path(name).expanduser().absolute() for name in self.plugins]
        for path in (path for path in paths if not path.is_file()):
            raise UserError(f"`plugins` names {path}, which is not a file. Correct the path.")
        return paths

    def profile(self) -> list[Shape]:
        """The input's smallest, usual and largest shape; none for a static engine."""
        if not self.shapes:
            return []
        side = r"[1-9]\d{0,4}"
        if len(self.shapes) == 3 and all(
            re.fullmatch(f"{side}x3x{side}x{side}", shape) for shape in self.shapes
        ):
            shapes = [tuple(map(int, shape.split("x"))) for shape in self.shapes]
            if all(a <= b <= c for a, b, c in zip(*shapes, strict=True)):
                return shapes
        raise UserError(
            f"`shapes` is {', '.join(self.shapes)}. Give the smallest, the usual and the largest, "
            "such as 1x3x320x320, 1x3x416x416, 1x3x640x640."
        )

    def check(self, shape: Shape, architecture: str) -> None:
        """What can be refused before a builder is made, which itself takes seconds."""
        if (profile := self.profile()) and not within(shape, profile):
            raise UserError(
                f"`shapes` leaves out the model's own, {'x'.join(map(str, shape))}. Widen it."
            )
        if self.sparsity == "require" and int(architecture.removeprefix("sm_")) < 80:
            raise UserError(
                f"`sparsity` is require, which needs sm_80 or later, and this GPU is "
                f"{architecture}. Set it to auto."
            )
        if self.dla_core >= 0 and (self.precision == "fp32" or profile):
            raise UserError(
                "`dla_core` is set, and a DLA has neither FP32 nor dynamic axes. "
                "Use `precision: fp16` with no `shapes`, or remove it."
            )


def within(shape: Shape, profile: list[Shape]) -> bool:
    return all(a <= n <= b for a, n, b in zip(profile[0], shape, profile[-1], strict=True))
