"""Refuses the DETR variants whose weights look ordinary, but would give wrong boxes here."""

import json
from pathlib import Path

from amr_trt.frames.errors import UserError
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
    """Holds the `config.json` that transformers saves beside the weights, if any, against ours."""
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return
    # The name is a common one, and the file may belong to something else.
    if not isinstance(config, dict) or "model_type" not in config:
        return
    for key, assumed in _ASSUMED.items():
        found = config.get(key, assumed)
        if found != assumed:
            raise UserError(
                f"{path} sets `{key}` to {json.dumps(found)}, and only {json.dumps(assumed)} can "
                "be built from safetensors. Export this model to ONNX, and use that file."
            )
