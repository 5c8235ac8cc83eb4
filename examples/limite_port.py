"""Limite in plain PyTorch, with a KV cache. It passes each stage through `record`, so it can be judged:

python examples/limite_port.py MODEL tokens.json trace.safetensors
ulpgate check trace.safetensors --model MODEL
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from port_tools import Record, keep_nothing, run_from_command_line
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

Stage = Callable[[str, Tensor], Tensor]


def norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=2.0**-23)


class Limite:
    """Call it with the next tokens of one sequence; it returns their logits."""

    def __init__(
        self, directory: Path, dtype: torch.dtype = torch.bfloat16, fused: bool = True, device: str = "cpu"
    ) -> None:
        self.config = json.loads((directory / "config.json").read_text())
        self.fused = fused
        stored = load_file(directory / "model.safetensors", device)
        self.weights = {
            name.removeprefix("model."): tensor.float()
            if name.endswith("xsa_alpha")
            else tensor.to(dtype, copy=True)
            for name, tensor in stored.items()
        }
        for i in range(self.config["num_hidden_layers"]):
            at = f"layers.{i}.self_attn."
            qkv = torch.cat([self.weights.pop(f"{at}{part}_proj.weight") for part in "qkv"])
            self.weights[at + "qkv"] = self.weights[at + "qkv_scale"] * qkv
            self.weights[at + "o"] = self.weights[at + "o_scale"] * self.weights.pop(at + "o_proj.weight")
        pairs, size = self.config["rope_n_pairs"], self.config["head_dim"]
        frequencies = (1 / self.config["rope_base_local"]) ** torch.linspace(0, 1, pairs)
        self.frequencies = functional.pad(frequencies.repeat_interleave(2), (0, size - 2 * pairs)).to(device)
        self.reset()

    def reset(self) -> None:
        self.seen = 0
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, tokens: Tensor, record: Record = keep_nothing) -> Tensor:
        config, embedding = self.config, self.weights["embed_tokens.weight"]
        history = [record("embed_norm", norm(record("embed", embedding[tokens])))]
        if config["ve_layers"]:
            rows = self.weights["value_embeds.weight"][tokens].unflatten(-1, (-1, config["ve_dim"]))
            padded = functional.pad(
                rows[:, : config["num_key_value_heads"]], (0, config["head_dim"] - config["ve_dim"])
            )
            self.value_embed = record("value_embed", padded)
        self.positions = torch.arange(self.seen, self.seen + len(tokens), device=embedding.device)
        angle = record("rope.angle", self.positions.float()[:, None] * self.frequencies)
        sin = angle.sin().to(embedding.dtype)
        sin[:, 1::2] *= -1
        self.cos, self.sin = record("rope.cos", angle.cos().to(embedding.dtype)), record("rope.sin", sin)

        for i in range(config["num_hidden_layers"]):
            history.append(self.layer(i, history, record))
        self.seen += len(tokens)

        x = record("final_norm", norm(history[-1]))
        if config["lm_head_precision_mode"] == "fp32_accumulate":
            x, embedding = x.float(), embedding.float()
        raw = record("head.raw", functional.linear(x, embedding))
        cap = config["softcap_logits"]
        return record("logits", cap["a"] * torch.sigmoid((raw.float() + cap["b"]) / cap["c"]))

    def layer(self, i: int, history: list[Tensor], record: Record) -> Tensor:
        def stage(name: str, value: Tensor) -> Tensor:
            return record(f"layers.{i}.{name}", value)

        def weight(name: str) -> Tensor:
            return self.weights[f"layers.{i}.{name}"]

        x = residual = history[i]
        if i in self.config["mudd_layers"]:
            hidden = stage(
                "mudd.hidden", functional.linear(stage("mudd.norm", norm(x)), self.weights["mudd.dense1"])
            )
            act = stage("mudd.act", functional.gelu(hidden))
            x = self.mix(i, "attn", "", act, history, stage)
            if self.config["mudd_mlp"]:
                residual = self.mix(i, "resid", "_mlp", act, history, stage)
        attended = self.attention(i, stage("attn.norm", norm(x)), stage)
        mid = stage("mid", weight("resid_lambda_attn") * residual + weight("post_lambda_attn") * attended)

        x = stage("mlp.norm", norm(mid))
        up = stage("mlp.up", functional.linear(x, weight("mlp.up_proj.weight")))
        if self.config["mlp_type"] == "swiglu":
            act = (
                functional.silu(stage("mlp.gate", functional.linear(x, weight("mlp.gate_proj.weight")))) * up
            )
        else:
            act = up.relu().square()
        down = stage("mlp.down", functional.linear(stage("mlp.act", act), weight("mlp.down_proj.weight")))
        return stage("out", weight("resid_lambda_mlp") * mid + weight("post_lambda_mlp") * down)

    def mix(self, i: int, site: str, suffix: str, act: Tensor, history: list[Tensor], stage: Stage) -> Tensor:
        dot = stage(f"mudd.{site}_dot", functional.linear(act, self.weights[f"mudd.dense2{suffix}"][i]))
        shares = dot + self.weights[f"mudd.bias{suffix}"][i]
        terms = [
            shares[:, n, None] * history[tap] for n, tap in enumerate(self.config["mudd_tap_idx"][str(i)])
        ]
        return stage(f"mudd.{site}_mix", sum(terms[1:], terms[0]))

    def rotate(self, z: Tensor) -> Tensor:
        return self.cos[:, None] * z + self.sin[:, None] * z.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)

    def attention(self, i: int, x: Tensor, stage: Stage) -> Tensor:
        config, at = self.config, f"layers.{i}.self_attn."
        heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
        qkv = stage("attn.qkv", functional.linear(x, self.weights[at + "qkv"]))
        q, k, v = qkv.unflatten(-1, (-1, config["head_dim"])).split([heads, groups, groups], dim=1)
        if i in config["ve_layers"]:
            logit = stage(
                "attn.ve_logit",
                functional.linear(x[:, : config["ve_gate_channels"]], self.weights[at + "ve_gate"][:groups]),
            )
            v = v + (config["ve_gate_scale"] * logit.sigmoid())[..., None] * self.value_embed
        v, q, k = stage("attn.v", v), stage("attn.q_norm", norm(q)), stage("attn.k_norm", norm(k))
        if i not in config["global_layers"]:
            q, k = stage("attn.q_rope", self.rotate(q)), stage("attn.k_rope", self.rotate(k))
        y = stage(
            "attn.context",
            self.attend(i, q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1), stage).transpose(0, 1),
        )

        if i in config["xsa_layers"]:
            unit = stage(
                "attn.v_unit", functional.normalize(v.float(), dim=-1, eps=config["xsa_normalize_eps"])
            )
            unit = unit.repeat_interleave(heads // groups, dim=1)
            dot = stage("attn.xsa_dot", (y.float() * unit).sum(-1))
            y = stage(
                "attn.xsa", y - ((self.weights[at + "xsa_alpha"].tanh() * dot)[..., None] * unit).to(y.dtype)
            )
        if config["attn_gate_channels"]:
            logit = stage(
                "attn.gate_logit",
                functional.linear(x[:, : config["attn_gate_channels"]], self.weights[at + "attn_gate"]),
            )
            y = stage("attn.gated", y * (2 * logit.sigmoid())[..., None])
        return stage("attn.out", functional.linear(y.flatten(1), self.weights[at + "o"]))

    def attend(self, i: int, q: Tensor, k: Tensor, v: Tensor, stage: Stage) -> Tensor:
        """On [heads, T, D]."""
        if i in self.cache:
            k, v = torch.cat([self.cache[i][0], k], dim=1), torch.cat([self.cache[i][1], v], dim=1)
        end = self.seen + q.shape[1]
        window = end if i in self.config["global_layers"] else self.config["sliding_window"]
        first_kept = max(0, k.shape[1] - window)
        self.cache[i] = (k[:, first_kept:], v[:, first_kept:])

        scale = self.config["attention_softmax_scale"]
        if self.fused and (q.shape[1] == 1 or (self.seen == 0 and end <= window + 1)):  # no mask is needed
            return functional.scaled_dot_product_attention(
                q[None], k[None], v[None], is_causal=q.shape[1] > 1, scale=scale, enable_gqa=True
            )[0]
        age = self.positions[:, None] - torch.arange(end - k.shape[1], end, device=k.device)
        visible = (age >= 0) & (age <= window)
        if self.fused:
            return functional.scaled_dot_product_attention(
                q[None], k[None], v[None], visible, scale=scale, enable_gqa=True
            )[0]
        k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
        scores = stage("attn.scores", stage("attn.qk", (q @ k.mT).transpose(0, 1)) * scale)
        probs = scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1, dtype=torch.float32).to(q.dtype)
        return stage("attn.probs", probs).transpose(0, 1) @ v


if __name__ == "__main__":
    run_from_command_line(Limite)
