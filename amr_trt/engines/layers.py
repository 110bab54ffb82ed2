"""An engine's layers, from the inspector's JSON. This loads no GPU library."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

# TensorRT 8.6 describes a format in a sentence, and later versions in a word.
_PRECISIONS = {
    **{name: name for name in ("int8", "int4", "fp8", "fp16", "fp32", "int32", "int64", "bool")},
    **{"half": "fp16", "float": "fp32", "bfloat16": "bf16", "bf16": "bf16", "uint8": "uint8"},
}


@dataclass(frozen=True)
class EngineLayer:
    """A plan that was built without details gives only the name."""

    name: str
    kind: str = ""
    precision: str = ""  # Of its input, which is what it computes in.
    output_precision: str = ""
    nodes: tuple[str, ...] = ()  # Several were fused.
    multiply_adds: int = 0  # For convolutions.
    sparse: bool = False

    @property
    def is_reformat(self) -> bool:
        return self.kind == "Reformat" or (not self.kind and self.name.startswith("Reformatting"))


def read_layers(information: str) -> list[EngineLayer]:
    # The inspector prints floats as C does, and separates names by control characters.
    information = re.sub(r'(": )-?(inf|nan)\b', r"\1null", information)
    return [_layer(entry) for entry in json.loads(information, strict=False)["Layers"]]


def fell_back(layers: list[EngineLayer]) -> list[str]:
    """Of an engine that was built for a DLA, the layers that run on the GPU."""
    idle = ("DLA", "NoOp", "Constant")
    return [layer.name for layer in layers if layer.kind not in idle and not layer.is_reformat]


def _layer(entry: str | dict[str, Any]) -> EngineLayer:
    if isinstance(entry, str):
        return EngineLayer(entry, nodes=_nodes(entry, ""))
    inputs, outputs = entry.get("Inputs") or [{}], entry.get("Outputs") or [{}]
    multiply_adds = 0
    if entry.get("ParameterType") == "Convolution":
        places = math.prod(max(n, 0) for n in outputs[0].get("Dimensions", [])[2:])
        multiply_adds = places * entry.get("Weights", {}).get("Count", 0)
    return EngineLayer(
        entry["Name"],
        entry.get("LayerType", ""),
        _precision(inputs[0]) or _precision(outputs[0]),
        _precision(outputs[0]),
        _nodes(entry["Name"], entry.get("Metadata", "")),
        multiply_adds,
        "sparse" in entry.get("TacticName", ""),
    )


def _precision(tensor: dict[str, Any]) -> str:
    words = re.findall(r"\w+", tensor.get("Datatype", tensor.get("Format/Datatype", "")).lower())
    return next((_PRECISIONS[word] for word in words if word in _PRECISIONS), "")


def _nodes(name: str, metadata: str) -> tuple[str, ...]:
    """Without metadata, a fused layer's name is made of its parts' names."""
    if name.startswith("Reformatting"):
        return ()
    parts = re.findall(r"\[ONNX Layer: (.*?)\]", metadata) or [
        part.rstrip(")") for part in re.split(r" \+ | \|\| |, |PWN\(", name)
    ]
    return tuple(dict.fromkeys(filter(None, parts)))
