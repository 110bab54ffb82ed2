"""The `config.json` that transformers saves beside the weights, if there is one."""

import json
from pathlib import Path
from typing import Any

from amr_trt.core.errors import UserError
from amr_trt.model.detr.transformer import HEADS

_ASSUMED = {
    "model_type": "detr",
    "dilation": False,
    "activation_function": "relu",
    "position_embedding_type": "sine",
    "encoder_attention_heads": HEADS,
    "decoder_attention_heads": HEADS,
}


def check_config(path: Path) -> None:
    """Refuses the DETR variants whose weights look ordinary, but would give wrong boxes here."""
    config = _read(path)
    for key, assumed in _ASSUMED.items():
        found = config.get(key, assumed)
        if found != assumed:
            raise UserError(
                f"{path} sets `{key}` to {json.dumps(found)}, and only {json.dumps(assumed)} can "
                "be built from safetensors. Export this model to ONNX, and use that file."
            )


def class_names(path: Path) -> tuple[str, ...]:
    names = _read(path).get("id2label")
    if not isinstance(names, dict):
        return ()
    return tuple(str(names.get(str(number))) for number in range(len(names)))


def _read(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    # The name is a common one, and the file may belong to something else.
    return config if isinstance(config, dict) and "model_type" in config else {}
