"""A Llama in JAX that keeps its intermediates in a dictionary, which is all that `check` needs.

python jax_port.py MODEL_DIRECTORY TOKEN_ID...
"""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import ulpgate
from jax import numpy as jnp
from safetensors.flax import load_file


def run_llama(directory: Path, ids: Any) -> dict[str, Any]:
    config = json.loads((directory / "config.json").read_text())
    weights = {name: w.astype(jnp.float32) for name, w in load_file(directory / "model.safetensors").items()}
    size = config["hidden_size"] // config["num_attention_heads"]
    angles = jnp.outer(
        jnp.arange(len(ids)), config["rope_theta"] ** -(jnp.arange(size) % (size // 2) * 2 / size)
    )[:, None]
    intermediates: dict[str, Any] = {}

    def keep(x: Any) -> Any:
        intermediates[str(len(intermediates))] = x
        return x

    def project(x: Any, name: str) -> Any:
        return keep(x @ weights[f"model.{name}.weight"].T)

    def normalize(x: Any, name: str) -> Any:
        return keep(
            x
            * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
            * weights[f"model.{name}.weight"]
        )

    def rotate(x: Any) -> Any:
        first, second = jnp.split(x, 2, -1)
        return keep(x * jnp.cos(angles) + jnp.concatenate([-second, first], -1) * jnp.sin(angles))

    x = weights["model.embed_tokens.weight"][ids]
    for layer in (f"layers.{i}" for i in range(config["num_hidden_layers"])):
        y = normalize(x, f"{layer}.input_layernorm")
        q, k, v = (project(y, f"{layer}.self_attn.{name}_proj").reshape(len(ids), -1, size) for name in "qkv")
        y = keep(jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True))
        x = keep(x + project(y.reshape(len(ids), -1), f"{layer}.self_attn.o_proj"))
        y = normalize(x, f"{layer}.post_attention_layernorm")
        y = keep(jax.nn.silu(project(y, f"{layer}.mlp.gate_proj")) * project(y, f"{layer}.mlp.up_proj"))
        x = keep(x + project(y, f"{layer}.mlp.down_proj"))
    project(normalize(x, "norm"), "embed_tokens")  # the head is tied
    return intermediates


if __name__ == "__main__":
    model, ids = Path(sys.argv[1]), jnp.array([int(token) for token in sys.argv[2:]])
    result = ulpgate.check({"input_ids": ids, **run_llama(model, ids)}, model, match=True)
    print(result)
    sys.exit(0 if result else 1)
