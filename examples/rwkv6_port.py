"""RWKV-6 in plain PyTorch, with its state. It passes each stage through `record`, so it can be judged:

python examples/rwkv6_port.py MODEL tokens.json trace.safetensors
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


def recurrence(
    r: Tensor, k: Tensor, v: Tensor, decay: Tensor, bonus: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """On [T, heads, S], in fp32. Returns y and the new state."""
    r, k, v, bonus = (
        r.float()[:, :, None],
        k.float()[..., None],
        v.float()[:, :, None],
        bonus.float()[..., None],
    )
    y = []
    for t in range(len(r)):
        outer = k[t] * v[t]
        y.append(r[t] @ (bonus * outer + state))
        state = outer + decay[t, ..., None] * state
    return torch.stack(y).squeeze(2), state


class Rwkv6:
    """Call it with the next tokens of one sequence; it returns their logits."""

    def __init__(self, directory: Path, dtype: torch.dtype = torch.float16) -> None:
        self.config = json.loads((directory / "config.json").read_text())
        self.every = self.config.get("rescale_every", 6)
        self.weights = {}
        for name, tensor in load_file(directory / "model.safetensors").items():
            keeps_fp32 = name.endswith("time_decay") and dtype == torch.float16
            self.weights[name.removeprefix("rwkv.")] = tensor.to(
                torch.float32 if keeps_fp32 else dtype, copy=True
            )
        for i in range(self.config["num_hidden_layers"] if self.every > 0 else 0):
            for name in ("attention.output.weight", "feed_forward.value.weight"):
                self.weights[f"blocks.{i}.{name}"] /= 2 ** (i // self.every)
        self.reset()

    def reset(self) -> None:
        self.carried: dict[str, Tensor] = {}

    def __call__(self, tokens: Tensor, record: Record = keep_nothing) -> Tensor:
        x = record(
            "embed_norm",
            self.norm(record("embed", self.weights["embeddings.weight"][tokens]), "blocks.0.pre_ln"),
        )
        for i in range(self.config["num_hidden_layers"]):
            x = self.layer(i, x, record)
        x = record("final_norm", self.norm(x, "ln_out", 1e-5))
        return record("logits", functional.linear(x, self.weights["head.weight"]))

    def norm(self, x: Tensor, module: str, eps: float | None = None) -> Tensor:
        gain, bias = self.weights[module + ".weight"], self.weights[module + ".bias"]
        return functional.layer_norm(
            x, x.shape[-1:], gain, bias, eps or self.config.get("layer_norm_epsilon", 1e-5)
        )

    def toward_previous(self, x: Tensor, module: str) -> Tensor:
        previous = torch.cat([self.carried.get(module, torch.zeros_like(x[:1])), x[:-1]])
        self.carried[module] = x[-1:]
        return previous - x

    def layer(self, i: int, x: Tensor, record: Record) -> Tensor:
        def stage(name: str, value: Tensor) -> Tensor:
            return record(f"layers.{i}.{name}", value)

        block = f"blocks.{i}."
        x = stage(
            "att.residual",
            x + self.time_mixing(block + "attention.", stage("att.ln", self.norm(x, block + "ln1")), stage),
        )
        x = x + self.channel_mixing(
            block + "feed_forward.", stage("ffn.ln", self.norm(x, block + "ln2")), stage
        )
        return stage("out", x / 2 if self.every > 0 and (i + 1) % self.every == 0 else x)

    def time_mixing(self, at: str, x: Tensor, stage: Stage) -> Tensor:
        w = self.weights
        step = self.toward_previous(x, at)
        down = stage(
            "att.mix_down", stage("att.mix_x", x + step * w[at + "time_maa_x"][0]) @ w[at + "time_maa_w1"]
        )
        up = stage(
            "att.mix_up",
            (down.tanh().unflatten(-1, (5, -1)).transpose(0, 1) @ w[at + "time_maa_w2"]).transpose(0, 1),
        )
        shares = torch.cat([w[at + "time_maa_" + mix] for mix in "wkvrg"], dim=1) + up
        xw, xk, xv, xr, xg = stage("att.mixed", x[:, None] + step[:, None] * shares).unbind(1)
        r, k, v, gate = (
            stage("att." + name, functional.linear(source, w[f"{at}{name}.weight"]))
            for name, source in (("receptance", xr), ("key", xk), ("value", xv), ("gate", xg))
        )
        up = stage(
            "att.decay_up",
            stage("att.decay_down", xw @ w[at + "time_decay_w1"]).tanh() @ w[at + "time_decay_w2"],
        )
        decay = stage(
            "att.decay", (-stage("att.decay_raw", w[at + "time_decay"][0] + up).float().exp()).exp()
        )

        bonus = w[at + "time_faaaa"]
        heads, size = bonus.shape
        state = self.carried.get(at + "state", torch.zeros(heads, size, size))
        r, k, v, decay = (part.unflatten(-1, (heads, size)) for part in (r, k, v, decay))
        y, state = recurrence(r, k, v, decay, bonus, state)
        self.carried[at + "state"] = stage("att.state", state)
        eps = 1e-5 * self.config.get("head_size_divisor", 8) ** 2
        y = functional.group_norm(
            stage("att.wkv", y.flatten(1)),
            heads,
            w[at + "ln_x.weight"].float(),
            w[at + "ln_x.bias"].float(),
            eps,
        )
        gated = stage("att.gated", stage("att.norm", y).to(x.dtype) * functional.silu(gate))
        return stage("att.output", functional.linear(gated, w[at + "output.weight"]))

    def channel_mixing(self, at: str, x: Tensor, stage: Stage) -> Tensor:
        w = self.weights
        shares = torch.cat([w[at + "time_maa_k"], w[at + "time_maa_r"]], dim=1)
        xk, xr = stage("ffn.mixed", x[:, None] + self.toward_previous(x, at)[:, None] * shares).unbind(1)
        act = stage("ffn.act", stage("ffn.key", functional.linear(xk, w[at + "key.weight"])).relu().square())
        value = stage("ffn.value", functional.linear(act, w[at + "value.weight"]))
        return stage("ffn.receptance", functional.linear(xr, w[at + "receptance.weight"])).sigmoid() * value


if __name__ == "__main__":
    run_from_command_line(Rwkv6)
