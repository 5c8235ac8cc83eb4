"""Fused kernels for the study, simulated in PyTorch: a reference, correct variants, and faulty ones.

A variant takes fp32 copies of the inputs and a function `r` that rounds to the 16-bit format. Its result is
rounded once more. Each fault has the words of a true cause or symptom, which are model-labelled.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]


@dataclass
class Kind:
    shapes: Sequence[tuple[int, ...]]
    reference: Function
    correct: list[Function]
    faulty: dict[str, tuple[Function, str]]  # the words are a regular expression
    scales: list[float] = field(default_factory=list)  # of the first inputs


def rms(x: Tensor, eps: float = 1e-6) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def get_dtype(r: Function) -> torch.dtype:
    """The one that `r` rounds to."""
    return torch.bfloat16 if r(torch.tensor(1 + 2**-10)) == 1 else torch.float16


def truncate(x: Tensor, r: Function) -> Tensor:
    """Towards zero, to the format that `r` rounds to."""
    dropped_bits = 16 if get_dtype(r) == torch.bfloat16 else 13
    return (x.view(torch.int32) >> dropped_bits << dropped_bits).view(torch.float32)


def zero_tail(x: Tensor, count: int = 3) -> Tensor:
    return functional.pad(x[..., :-count], (0, count))


def rotate(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def make_angles(x: Tensor, base: float = 10000, first: int = 0) -> Tensor:
    frequencies = base ** -(torch.arange(0, x.shape[-1], 2) / x.shape[-1])
    return ((torch.arange(x.shape[-2]) + first)[:, None] * frequencies).repeat(1, 2)


def apply_rope(x: Tensor, angles: Tensor) -> Tensor:
    return x * angles.cos().to(x.dtype) + rotate(x) * angles.sin().to(x.dtype)


def attend(
    q: Tensor, k: Tensor, v: Tensor, cap: float = 0, window: int = 1000, shift: int = 0, scale: float = 0.125
) -> Tensor:
    scores = q @ k.mT * scale
    scores = cap * torch.tanh(scores / cap) if cap else scores
    distance = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    scores = scores.masked_fill((distance < -shift) | (distance > window), -math.inf)
    return scores.float().softmax(-1).to(v.dtype) @ v


def attend_online(
    r: Function, q: Tensor, k: Tensor, v: Tensor, cap: float = 0, window: int = 1000, rescales: bool = True
) -> Tensor:
    """FlashAttention: unnormalized probabilities are rounded for the tensor cores."""
    largest = torch.full((*q.shape[:-1], 1), -1e30)
    total, output = torch.zeros_like(largest), torch.zeros_like(q)
    for first in range(0, k.shape[-2], 32):
        scores = q @ k[..., first : first + 32, :].mT * 0.125
        scores = cap * torch.tanh(scores / cap) if cap else scores
        distance = torch.arange(q.shape[-2])[:, None] - torch.arange(first, first + scores.shape[-1])
        scores = scores.masked_fill((distance < 0) | (distance > window), -math.inf)
        raised = torch.maximum(largest, scores.amax(-1, keepdim=True))
        weights, correction = (scores - raised).exp(), (largest - raised).exp()
        total = total * correction + weights.sum(-1, keepdim=True)
        output = output * (correction if rescales else 1) + r(weights) @ v[..., first : first + 32, :]
        largest = raised
    return output / total


def sum_in_16_bits(r: Function, x: Tensor, weight: Tensor, block: int = 16) -> Tensor:
    total = torch.zeros(len(x), len(weight))
    for first in range(0, x.shape[1], block):
        total = r(total + x[:, first : first + block] @ weight[:, first : first + block].T)
    return total


def split_k(x: Tensor, weight: Tensor) -> Tensor:
    return torch.stack([a @ b.T for a, b in zip(x.chunk(7, 1), weight.chunk(7, 1), strict=True)]).sum(0)


def get_labels(logits: Tensor, shift: int = 0) -> Tensor:
    return (torch.arange(len(logits)) * 37 + shift) % logits.shape[1]


def capped_loss(logits: Tensor, cap: float = 30, shift: int = 0, **options: Any) -> Tensor:
    return functional.cross_entropy(
        cap * torch.tanh(logits.float() / cap), get_labels(logits, shift), reduction="none", **options
    )


def rms_gradient(x: Tensor, gain: Tensor, upstream: Tensor, eps: float = 1e-6, weight: float = 1) -> Tensor:
    inverse = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return inverse * (
        upstream * gain - weight * x * inverse**2 * (upstream * gain * x).mean(-1, keepdim=True)
    )


def scan(decay: Tensor, x: Tensor, chunk: int = 1000, r: Function = lambda x: x) -> Tensor:
    state, states = torch.zeros_like(x[0]), []
    for t in range(len(x)):
        state = r(torch.sigmoid(decay[t] + 3) * state * (t % chunk > 0) + x[t])
        states.append(state)
    return torch.stack(states)


def fake_quantize(x: Tensor, limit: float = 127, rounding: Function = torch.round) -> Tensor:
    scale = x.abs().amax(-1, keepdim=True) / limit
    return rounding(x / scale) * scale


def adam(p: Tensor, g: Tensor, m: Tensor, beta: float = 0.9, eps: float = 1e-3, decay: float = 0.1) -> Tensor:
    return p * (1 - 0.5 * decay) - 0.5 * (beta * m + (1 - beta) * g) / (
        (0.05 * g * g + 0.95 * m * m).sqrt() + eps
    )


def convolve(x: Tensor, taps: Tensor) -> Tensor:
    padded = functional.pad(x, (0, 0, len(taps) - 1, 0))
    return torch.stack([padded[i : i + len(x)] * tap for i, tap in enumerate(taps)]).sum(0)


ROWS, PAIR = (48, 1030), [(48, 1030), (48, 1030)]
HEADS = [(2, 3, 100, 64)] * 3
PRODUCT = [(40, 2051), (72, 2051)]
TRUNCATION = "truncation|times the formula's"

# The judge was developed on these.
DEVELOPMENT_KINDS = {
    "Llama's RMSNorm": Kind(
        [ROWS, ROWS[1:]],
        lambda x, w: w * rms(x.float()).to(x.dtype),
        [
            lambda r, x, w: rms(x) * w,
            lambda r, x, w: r(x / (x.square().sum(-1, keepdim=True) / 1030 + 1e-6).sqrt()) * w,
        ],
        {
            "epsilon": (lambda r, x, w: rms(x, 1e-5) * w, r"about (1\.0\d*e-05|1e-05|9\.\d*e-06)"),
            "padded count": (
                lambda r, x, w: rms(functional.pad(x, (0, 26)))[:, :-26] * w,
                "times the formula's|about 105",
            ),
            "truncation": (lambda r, x, w: truncate(rms(x) * w, r), TRUNCATION),
            "tail": (lambda r, x, w: zero_tail(rms(x) * w), "zero, from column 1027"),
        },
        [0.01],
    ),
    "add and RMSNorm": Kind(
        [*PAIR, ROWS[1:]],
        lambda x, y, w: w * rms((x + y).float()).to(x.dtype),
        [lambda r, x, y, w: rms(x + y) * w, lambda r, x, y, w: rms(r(x + y)) * w],
        {
            "no residual": (lambda r, x, y, w: rms(x) * w, "add .*left out"),
            "gain plus one": (lambda r, x, y, w: rms(x + y) * (1 + w), "plus one|1 \\+"),
            "last row": (lambda r, x, y, w: zero_tail((rms(x + y) * w).T, 1).T, "row 47"),
        },
    ),
    "SwiGLU": Kind(
        PAIR,
        lambda gate, up: functional.silu(gate) * up,
        [
            lambda r, g, u: g * torch.sigmoid(g) * u,
            lambda r, g, u: r(g / (1 + torch.exp2(-g * math.log2(math.e)))) * u,
        ],
        {
            "swapped": (lambda r, g, u: functional.silu(u) * g, "swapped"),
            "gelu": (lambda r, g, u: functional.gelu(g) * u, "computed as gelu"),
            "truncation": (lambda r, g, u: truncate(functional.silu(g) * u, r), TRUNCATION),
        },
        [2],
    ),
    "layer norm": Kind(
        [ROWS, ROWS[1:], ROWS[1:]],
        lambda x, w, b: functional.layer_norm(x, x.shape[-1:], w, b),
        [
            lambda r, x, w, b: (
                (x - x.mean(-1, True))
                * (x.square().mean(-1, True) - x.mean(-1, True) ** 2 + 1e-5).rsqrt()
                * w
                + b
            ),
            lambda r, x, w, b: r(functional.layer_norm(x, x.shape[-1:], w)) + b,
        ],
        {
            "no mean": (lambda r, x, w, b: rms(x, 1e-5) * w + b, "mean"),
            "no bias": (lambda r, x, w, b: functional.layer_norm(x, x.shape[-1:], w), "bias .*left out"),
            "epsilon": (lambda r, x, w, b: functional.layer_norm(x, x.shape[-1:], w, b, 1e-6), "epsilon"),
        },
        [0.02],
    ),
    "causal attention": Kind(
        HEADS,
        attend,
        [attend_online, lambda r, q, k, v: attend(q, k, v)],
        {
            "one key ahead": (lambda r, q, k, v: attend(q, k, v, shift=1), "mask"),
            "scale": (lambda r, q, k, v: attend(q, k, v, scale=0.12), "about 0.1(2|199)"),
            "no rescaling": (lambda r, q, k, v: attend_online(r, q, k, v, rescales=False), "row 3[2-9]"),
        },
    ),
    "softcapped attention, fp32 reference": Kind(
        HEADS,
        lambda q, k, v: attend(q.float(), k.float(), v.float(), cap=5).to(q.dtype),
        [lambda r, q, k, v: attend_online(r, q, k, v, cap=5)],
        {
            "no cap": (lambda r, q, k, v: attend_online(r, q, k, v), "tanh .*left out"),
            "cap": (lambda r, q, k, v: attend_online(r, q, k, v, cap=5.5), r"about 5\.[45]"),
        },
        [2],
    ),
    "linear with bias and gelu": Kind(
        [*PRODUCT, (72,)],
        lambda x, w, b: functional.gelu(functional.linear(x, w, b)),
        [
            lambda r, x, w, b: functional.gelu(split_k(x, w) + b),
            lambda r, x, w, b: functional.gelu(r(r(x @ w.T) + b)),
        ],
        {
            "16-bit sum": (
                lambda r, x, w, b: functional.gelu(sum_in_16_bits(r, x, w) + b),
                "accumulator|rounding noise",
            ),
            "tail of K": (lambda r, x, w, b: functional.gelu(x[:, :-3] @ w[:, :-3].T + b), "last 3"),
            "bias last": (lambda r, x, w, b: functional.gelu(x @ w.T) + b, "bias"),
        },
        [0.03],
    ),
    "RoPE": Kind(
        HEADS[:1],
        lambda x: apply_rope(x, make_angles(x)),
        [lambda r, x: apply_rope(x, make_angles(x))],
        {
            "base": (lambda r, x: apply_rope(x, make_angles(x, 10100)), r"about 1\.01"),
            "sign": (lambda r, x: apply_rope(x, -make_angles(x)), "negate|subtract"),
            "16-bit phase": (lambda r, x: apply_rope(x, r(make_angles(x))), "rounded"),
        },
    ),
    "RMSNorm's gradient": Kind(
        [ROWS, ROWS[1:], ROWS],
        lambda x, w, g: rms_gradient(x.float(), w.float(), g.float()).to(x.dtype),
        [lambda r, x, w, g: torch.func.vjp(lambda t: rms(t) * w, x)[1](g)[0]],
        {
            "no second term": (lambda r, x, w, g: rms_gradient(x, w, g, weight=0), "left out"),
            "sign": (lambda r, x, w, g: rms_gradient(x, w, g, weight=-1), "computed as add|about -"),
        },
    ),
    "Int8 quantize and dequantize": Kind(
        [ROWS],
        lambda x: fake_quantize(x.float()).to(x.dtype),
        [lambda r, x: (x * (127 / x.abs().amax(-1, True))).round() * (x.abs().amax(-1, True) / 127)],
        {
            "floor": (lambda r, x: fake_quantize(x, rounding=torch.floor), "floor"),
            "limit": (lambda r, x: fake_quantize(x, 128), "about 128"),
        },
    ),
}

# These were held out until the judge was finished, and then prompted three corrections.
LATER_KINDS = {
    "GeGLU": Kind(
        PAIR,
        lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
        [
            lambda r, g, u: 0.5 * g * (1 + torch.tanh(0.7978845608 * (g + 0.044715 * g**3))) * u,
            lambda r, g, u: r(g * torch.sigmoid(1.5957691216 * (g + 0.044715 * g**3))) * u,
        ],
        {
            "erf form": (lambda r, g, u: functional.gelu(g) * u, r"computed as gelu\b"),
            "quick gelu": (lambda r, g, u: g * torch.sigmoid(1.702 * g) * u, "gelu"),
            "shifted input": (
                lambda r, g, u: (
                    functional.gelu(g, approximate="tanh") * torch.cat([u[:, :1024], u[:, :6]], 1)
                ),
                "from column 1024",
            ),
        },
        [2],
    ),
    "Gemma's RMSNorm": Kind(
        [(5, 13, 2304), (2304,)],
        lambda x, w: (rms(x.float()) * (1 + w.float())).to(x.dtype),
        [lambda r, x, w: rms(x) + rms(x) * w, lambda r, x, w: r(rms(x)) * (1 + w)],
        {
            "no offset": (lambda r, x, w: rms(x) * w, "left out"),
            "epsilon outside": (
                lambda r, x, w: x / (x.square().mean(-1, True).sqrt() + 1e-6) * (1 + w),
                "left out|constant",
            ),
            "partial sum": (
                lambda r, x, w: x * (x[..., :2048].square().sum(-1, True) / 2304 + 1e-6).rsqrt() * (1 + w),
                "last 256",
            ),
            "truncation": (lambda r, x, w: truncate(rms(x) * (1 + w), r), TRUNCATION),
        },
        [0.005, 0.3],
    ),
    "windowed attention": Kind(
        HEADS,
        lambda q, k, v: attend(q, k, v, window=31),
        [lambda r, q, k, v: attend_online(r, q, k, v, window=31)],
        {
            "window short": (lambda r, q, k, v: attend_online(r, q, k, v, window=30), "mask"),
            "window long": (lambda r, q, k, v: attend_online(r, q, k, v, window=32), "mask"),
            "first head's keys": (
                lambda r, q, k, v: attend_online(r, q, k[:, [0, 0, 2]], v, window=31),
                "axis-1 index 1",
            ),
        },
    ),
    "softcapped cross-entropy": Kind(
        [(300, 1030)],
        lambda x: capped_loss(x).to(x.dtype),
        [
            lambda r, x: (
                (30 * torch.tanh(x / 30)).exp().sum(-1).log()
                - 30 * torch.tanh(x.gather(1, get_labels(x)[:, None])[:, 0] / 30)
            )
        ],
        {
            "cap": (lambda r, x: capped_loss(x, 50), r"about (50|49\.)"),
            "labels shifted": (lambda r, x: capped_loss(x, shift=1), "label|index"),
            "smoothing": (lambda r, x: capped_loss(x, label_smoothing=0.1), "smoothing"),
        },
        [6],
    ),
    "softmax's gradient": Kind(
        PAIR,
        lambda x, g: ((p := x.float().softmax(-1)) * (g - (g * p).sum(-1, keepdim=True))).to(x.dtype),
        [lambda r, x, g: torch.func.vjp(lambda t: t.softmax(-1), x)[1](g)[0]],
        {
            "no sum": (lambda r, x, g: x.softmax(-1) * g, "left out"),
            "tail of the sum": (
                lambda r, x, g: (p := x.softmax(-1)) * (g - (g * p)[:, :1024].sum(-1, True)),
                "last 6",
            ),
        },
        [2],
    ),
    "gated recurrence": Kind(
        [(40, 256)] * 2,
        lambda decay, x: scan(decay.float(), x.float()).to(x.dtype),
        [
            lambda r, d, x: (
                (products := torch.sigmoid(d + 3).double().cumprod(0)).mul((x / products).cumsum(0)).float()
            )
        ],
        {
            "state lost": (lambda r, d, x: scan(d, x, chunk=16), "from row 16"),
            "16-bit state": (lambda r, d, x: scan(d, x, r=r), "rounded|16-bit"),
            "bias": (lambda r, d, x: scan(d - 0.1, x), r"about 2\.(9|89)"),
        },
    ),
    "AdamW step": Kind(
        [ROWS] * 3,
        lambda p, g, m: adam(p.float(), g.float(), m.float()).to(p.dtype),
        [
            lambda r, p, g, m: (
                p - 0.05 * p - 0.5 * torch.lerp(g, m, 0.9) / (torch.lerp(g * g, m * m, 0.95).sqrt() + 1e-3)
            )
        ],
        {
            "beta": (lambda r, p, g, m: adam(p, g, m, beta=0.91), "constant"),
            "epsilon": (lambda r, p, g, m: adam(p, g, m, eps=1e-8), "left out|constant"),
            "no decay": (lambda r, p, g, m: adam(p, g, m, decay=0), "left out|about 1"),
        },
        [1, 0.02, 0.02],
    ),
    "causal convolution and silu": Kind(
        [(67, 512), (4, 512)],
        lambda x, taps: functional.silu(convolve(x, taps)),
        [lambda r, x, taps: functional.silu(convolve(x, taps))],
        {
            "no activation": (lambda r, x, taps: convolve(x, taps), "silu .*left out"),
            "wraps around": (
                lambda r, x, taps: functional.silu(convolve(torch.cat([x[-3:], x]), taps)[3:]),
                "row 0-2",
            ),
            "chunk boundary": (
                lambda r, x, taps: functional.silu(torch.cat([convolve(part, taps) for part in x.split(64)])),
                "row 64",
            ),
        },
    ),
    "gated MLP": Kind(
        [(33, 256), (688, 256), (688, 256), (256, 688)],
        lambda x, gate, up, down: functional.linear(functional.silu(x @ gate.T) * (x @ up.T), down),
        [lambda r, x, g, u, d: split_k(r(functional.silu(x @ g.T) * (x @ u.T)), d)],
        {
            "swapped": (lambda r, x, g, u, d: (functional.silu(x @ u.T) * (x @ g.T)) @ d.T, "swapped"),
            "tail of K": (
                lambda r, x, g, u, d: (functional.silu(x @ g.T) * (x @ u.T))[:, :640] @ d[:, :640].T,
                "last 48",
            ),
            "16-bit sum": (
                lambda r, x, g, u, d: sum_in_16_bits(r, functional.silu(x @ g.T) * (x @ u.T), d, 4),
                "accumulator|rounding noise",
            ),
        },
        [0.06],
    ),
    "scaled fp8 product": Kind(
        PRODUCT,
        lambda x, w: (
            (x.to(torch.float8_e4m3fn).float() * 0.37) @ (w.to(torch.float8_e4m3fn).float() * 0.011).T
        ).to(x.dtype),
        [
            lambda r, x, w: (
                split_k(x.to(torch.float8_e4m3fn).float(), w.to(torch.float8_e4m3fn).float()) * (0.37 * 0.011)
            )
        ],
        {
            "no scale": (
                lambda r, x, w: (
                    x.to(torch.float8_e4m3fn).float() @ w.to(torch.float8_e4m3fn).float().T * 0.011
                ),
                "left out|times the formula's",
            ),
            "16-bit sum": (
                lambda r, x, w: (
                    sum_in_16_bits(
                        r, x.to(torch.float8_e4m3fn).float(), w.to(torch.float8_e4m3fn).float(), 32
                    )
                    * (0.37 * 0.011)
                ),
                "accumulator|rounding noise",
            ),
            "e5m2": (
                lambda r, x, w: (
                    x.to(torch.float8_e5m2).float() @ w.to(torch.float8_e4m3fn).float().T * (0.37 * 0.011)
                ),
                "e5m2",
            ),
        },
    ),
}


def make_inputs(kind: Kind, dtype: torch.dtype, seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    scales = kind.scales + [1] * len(kind.shapes)
    return [
        (scale * torch.randn(shape, generator=generator)).to(dtype)
        for shape, scale in zip(kind.shapes, scales, strict=False)
    ]


def run_variant(variant: Function, inputs: list[Tensor]) -> Tensor:
    dtype = inputs[0].dtype
    output: Tensor = variant(lambda x: x.to(dtype).float(), *(x.float() for x in inputs))
    return output.to(dtype)
