"""A tiny OWL-ViT that finds colours. Of a word it reads the last letter, as in red, green, navy."""

import json

import numpy as np
import yaml
from safetensors.numpy import save_file

from amr_trt.core.files import sha256_of

WIDTH = 64
RED, GREEN = (np.full((64, 64, 3), bgr, np.uint8) for bgr in ((0, 0, 250), (0, 250, 0)))
_THREE = np.eye(3, WIDTH) - np.eye(3, WIDTH, 3)  # With a mean of 0, so a norm only scales them.


def _module(name, weight, bias=0.0):
    return {f"{name}.weight": weight, f"{name}.bias": np.full(len(weight), bias)}


def _norms(*names):
    return {k: v for name in names for k, v in _module(name, np.ones(WIDTH)).items()}


def _layer(root, passing=()):
    """Its attention adds the mean of all tokens, if `passing` names the value and the output."""
    layer = f"{root}.encoder.layers.0"
    tensors = _norms(f"{layer}.layer_norm1", f"{layer}.layer_norm2")
    for name in ("q", "k", "v", "out"):
        tensors |= _module(f"{layer}.self_attn.{name}_proj", np.eye(WIDTH) * (name in passing))
    for name in ("fc1", "fc2"):
        tensors |= _module(f"{layer}.mlp.{name}", np.zeros((WIDTH, WIDTH)))
    return tensors


def _vision():
    root = "owlvit.vision_model"
    tensors = _layer(root) | _norms(f"{root}.pre_layernorm", f"{root}.post_layernorm", "layer_norm")
    for name, rows in (("dense0", WIDTH), ("dense1", WIDTH), ("dense2", 4)):
        tensors |= _module(f"box_head.{name}", np.zeros((rows, WIDTH)))
    for name, bias in (("logit_shift", -0.7), ("logit_scale", 9)):
        tensors |= _module(f"class_head.{name}", np.zeros((1, WIDTH)), bias)
    patch = np.tile(_THREE.T[..., None, None], (32, 32)) / 1024
    return {
        **tensors,
        **_module("class_head.dense0", np.eye(3, WIDTH)),
        f"{root}.embeddings.class_embedding": np.repeat([1.0, -1.0], WIDTH // 2),
        f"{root}.embeddings.patch_embedding.weight": patch,
        f"{root}.embeddings.position_embedding.weight": np.zeros((5, WIDTH)),
    }


def tiny_owl(folder, vision=None, vectors=None, **keys):
    """Its manifest. `vectors` are what the three letters mean to another `vision` tower."""
    root, letters = "owlvit.text_model", [*map(chr, range(33, 127))]
    tokens = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    table = np.zeros((len(tokens), WIDTH))
    table[[tokens.index(f"{c}</w>") for c in "dny"]] = _THREE
    vectors = np.eye(3) - 1 / 3 if vectors is None else vectors
    tensors = {
        **(vision or _vision()),
        **_layer(root, ("v", "out")),
        **_norms(f"{root}.final_layer_norm"),
        f"{root}.embeddings.token_embedding.weight": table,
        f"{root}.embeddings.position_embedding.weight": np.zeros((16, WIDTH)),
        "owlvit.text_projection.weight": vectors.T @ _THREE,
    }
    weights = folder / "owl.safetensors"
    save_file({k: np.ascontiguousarray(v, np.float16) for k, v in tensors.items()}, weights)
    content = {
        "version": 1,
        "source": weights.name,
        "sha256": sha256_of(weights),
        "tokenizer_sha256": {n: sha256_of(folder / n) for n in ("vocab.json", "merges.txt")},
        "family": "owlvit",
        "input_size": {"width": 64, "height": 64},
    }
    (folder / "owl.yaml").write_text(yaml.safe_dump(content | keys))
    return str(folder / "owl.yaml")
