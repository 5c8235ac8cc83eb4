"""Ten faulty kernels from public bug reports, each with its repair: a held-out test set for the judge.

Each kernel is a CPU emulation of the reported mechanism, written from the report and not from the
project's code. Tile sizes that a report leaves open are typical values. With `is_repaired=True`, a kernel
computes in fp32 and rounds once. The selection of the reports and the causes are model-labelled.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

EPSILON = 1e-5
GROUP_COUNT = 32
SOFTCAP = 50.0
SOFTMAX_TILE_WIDTH = 32
KEY_TILE_LENGTH = 64
HEAD_BLOCK_SIZE = 8
SIGMOID_INPUT_LIMIT = 18.0


class Report(NamedTuple):
    """A public report, its emulation, and the arguments under which the emulation is judged."""

    name: str
    url: str
    operator: str
    kernel: Callable
    dtype: torch.dtype
    options: dict
    make_examples: Callable
    true_cause: str


def apply_affine(normalized, weight, bias=None):
    """Multiply by `weight` and add `bias` in fp32; either may be None."""
    if weight is not None:
        normalized = normalized * weight.float()
    return normalized if bias is None else normalized + bias.float()


def expand_kv_heads(tensor, query_head_count):
    """Convert keys or values to fp32, with one copy of each head for every query head that reads it."""
    return tensor.float().repeat_interleave(query_head_count // tensor.shape[-3], dim=-3)


def compute_scores(q, k):
    """Return the fp32 attention scores, scaled by the inverse square root of the head size."""
    return q.float() @ expand_kv_heads(k, q.shape[-3]).mT * q.shape[-1] ** -0.5


def apply_causal_mask(scores):
    """Set the scores of future keys to -inf. The queries are the last positions."""
    query_count, key_count = scores.shape[-2:]
    is_future = torch.ones(query_count, key_count, dtype=torch.bool).triu(key_count - query_count + 1)
    return scores.masked_fill(is_future, -math.inf)


def rotate_pairs(x, cos, sin):
    """Rotate adjacent channels of `x` [T, heads, D] in fp32, and round to the dtype of `x`."""
    values = x.float()
    swapped = values.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return (cos.float()[:, None] * values + sin.float()[:, None] * swapped).to(x.dtype)


def compute_linear(x, weight, bias=None, *, is_repaired):
    """The faulty epilogue converts the accumulator to fp16, whatever the output dtype."""
    accumulator = functional.linear(x.float(), weight.float(), None if bias is None else bias.float())
    if not is_repaired:
        accumulator = accumulator.half()
    return accumulator.to(x.dtype)


def compute_rms_norm(x, weight, *, is_repaired):
    """The faulty kernel divides each row by its largest magnitude, and does not rescale EPSILON."""
    values = x.float()
    if not is_repaired:
        values = values / values.abs().amax(-1, keepdim=True)
    normalized = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + EPSILON)
    return apply_affine(normalized, weight).to(x.dtype)


def compute_layer_norm(x, weight, bias, *, is_repaired):
    """The faulty kernel zero-pads each row to a power of two, and centers the padding lanes too."""
    width = x.shape[-1]
    values = x.float()
    mean = values.mean(-1, keepdim=True)
    if not is_repaired:
        values = functional.pad(values, (0, (1 << (width - 1).bit_length()) - width))
    centered = values - mean
    variance = centered.square().sum(-1, keepdim=True) / width
    normalized = centered[..., :width] * torch.rsqrt(variance + EPSILON)
    return apply_affine(normalized, weight, bias).to(x.dtype)


def compute_group_norm(x, weight, bias, *, is_repaired):
    """The faulty kernel averages by multiplying twice by a bf16 value of element_count ** -0.5."""
    groups = x.float().reshape(x.shape[0], GROUP_COUNT, -1)
    element_count = groups.shape[-1]
    coefficient = torch.tensor(element_count**-0.5).bfloat16().float()

    def compute_mean(values):
        total = values.sum(-1, keepdim=True)
        return total / element_count if is_repaired else total * coefficient * coefficient

    centered = groups - compute_mean(groups)
    normalized = (centered * torch.rsqrt(compute_mean(centered.square()) + EPSILON)).reshape(x.shape)
    return apply_affine(normalized.movedim(1, -1), weight, bias).movedim(-1, 1).to(x.dtype)


def compute_softmax(x, *, is_repaired):
    """The faulty kernel leaves zeros in the padding of a row's last tile; the repair writes -inf."""
    width = x.shape[-1]
    padding_value = -math.inf if is_repaired else 0.0
    padded = functional.pad(x.float(), (0, -width % SOFTMAX_TILE_WIDTH), value=padding_value)
    return padded.softmax(-1)[..., :width].to(x.dtype)


def compute_capped_attention(q, k, v, *, is_repaired):
    """The faulty kernel applies SOFTCAP after the causal mask, which maps -inf to -SOFTCAP."""
    scores = compute_scores(q, k)
    if is_repaired:
        scores = apply_causal_mask(SOFTCAP * torch.tanh(scores / SOFTCAP))
    else:
        scores = SOFTCAP * torch.tanh(apply_causal_mask(scores) / SOFTCAP)
    return (scores.softmax(-1) @ expand_kv_heads(v, q.shape[-3])).to(q.dtype)


def compute_tiled_attention(q, k, v, *, is_repaired):
    """Online-softmax attention. The faulty kernel keeps the unnormalized output in fp16 between tiles."""
    accumulator_dtype = torch.float32 if is_repaired else torch.float16
    scores = apply_causal_mask(compute_scores(q, k))
    values = expand_kv_heads(v, q.shape[-3])
    maximum = torch.full((*scores.shape[:-1], 1), torch.finfo(torch.float32).min)
    denominator = torch.zeros_like(maximum)
    accumulator = torch.zeros((*scores.shape[:-1], v.shape[-1]), dtype=accumulator_dtype)
    tiles = zip(scores.split(KEY_TILE_LENGTH, -1), values.split(KEY_TILE_LENGTH, -2), strict=True)
    for score_tile, value_tile in tiles:
        next_maximum = torch.maximum(maximum, score_tile.amax(-1, keepdim=True))
        correction = torch.exp(maximum - next_maximum)
        weights = torch.exp(score_tile - next_maximum)
        denominator = denominator * correction + weights.sum(-1, keepdim=True)
        rescaled = accumulator * correction.to(accumulator_dtype)
        tile_output = weights.to(accumulator_dtype).float() @ value_tile
        accumulator = (rescaled.float() + tile_output).to(accumulator_dtype)
        maximum = next_maximum
    return (accumulator.float() / denominator).to(q.dtype)


def compute_rope(x, cos, sin, *, is_repaired):
    """The faulty in-place kernel compares a block-local head index with the total head count.

    The mask is correct for the first block of heads only. A later, partial block also rotates the first
    heads of the next token. Tokens run in ascending order here, and writes past the tensor are discarded.
    """
    head_count = x.shape[1]
    if not is_repaired and head_count > HEAD_BLOCK_SIZE:
        excess_count = -head_count % HEAD_BLOCK_SIZE
        x = x.clone()
        if excess_count:
            x[1:, :excess_count] = rotate_pairs(x[1:, :excess_count], cos[:-1], sin[:-1])
    return rotate_pairs(x, cos, sin)


def compute_silu(x, *, is_repaired):
    """The faulty kernel clamps the argument of the sigmoid, and multiplies by the unclamped input."""
    values = x.float()
    if is_repaired:
        return functional.silu(values).to(x.dtype)
    return (values * values.clamp(-SIGMOID_INPUT_LIMIT, SIGMOID_INPUT_LIMIT).sigmoid()).to(x.dtype)


def compute_wkv6(r, k, v, decay, bonus, state=None, *, is_repaired):
    """The faulty kernel converts `decay` to the activation dtype. The report concerns a KDA recurrence."""
    if not is_repaired:
        decay = decay.to(r.dtype)
    r, k, v, decay, bonus = (tensor.float() for tensor in (r, k, v, decay, bonus))
    state = torch.zeros(*k.shape[1:], v.shape[-1]) if state is None else state.float()
    output = torch.empty(v.shape)
    for position in range(r.shape[0]):
        outer_product = k[position, :, :, None] * v[position, :, None, :]
        output[position] = (r[position, :, :, None] * (bonus[..., None] * outer_product + state)).sum(-2)
        state = outer_product + decay[position, :, :, None] * state
    return output


def make_no_examples():
    """Leave every shape to the judge."""
    return ()


def make_random_tensors(*shapes):
    """Return one reproducible, normally distributed bf16 tensor for each of `shapes`."""
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator).bfloat16() for shape in shapes)


def make_layer_norm_examples():
    """Return inputs with a hidden size of 768, which the report names."""
    return make_random_tensors((8, 768), (768,), (768,))


def make_group_norm_examples():
    """Return inputs with 320 channels, as in the first block of a diffusion U-Net."""
    return make_random_tensors((2, 320, 8, 8), (320,), (320,))


def make_rope_examples():
    """Return inputs with 12 heads of 64 channels, and the tables for a base of 10,000."""
    token_count, head_count, head_size = 16, 12, 64
    (x,) = make_random_tensors((token_count, head_count, head_size))
    frequencies = 10_000.0 ** (-torch.arange(0, head_size, 2) / head_size)
    angles = torch.outer(torch.arange(token_count), frequencies).repeat_interleave(2, dim=-1)
    signs = torch.tensor([-1.0, 1.0]).repeat(head_size // 2)
    return x, angles.cos().bfloat16(), (signs * angles.sin()).bfloat16()


REPORTS = [
    Report(
        name="linear_fp16_epilogue",
        url="https://github.com/thinking-machines-lab/batch_invariant_ops/issues/11",
        operator="linear",
        kernel=compute_linear,
        dtype=torch.bfloat16,
        options={},
        make_examples=make_no_examples,
        true_cause="The accumulator is converted to fp16 before bf16, so the result is rounded twice, "
        "overflows above 65,504 and loses precision below 2**-14.",
    ),
    Report(
        name="rms_norm_epsilon_after_rescaling",
        url="https://github.com/apple/coremltools/pull/2822",
        operator="rms_norm",
        kernel=compute_rms_norm,
        dtype=torch.float16,
        options={"eps": EPSILON},
        make_examples=make_no_examples,
        true_cause="Epsilon is added after the row is divided by max|x|, so the effective epsilon is "
        "eps * max|x|**2 and a row of zeros becomes NaN.",
    ),
    Report(
        name="layer_norm_padding_in_variance",
        url="https://github.com/linkedin/Liger-Kernel/issues/518",
        operator="layer_norm",
        kernel=compute_layer_norm,
        dtype=torch.bfloat16,
        options={"eps": EPSILON},
        make_examples=make_layer_norm_examples,
        true_cause="Each lane that pads the row to a power of two adds mean**2 to the sum of squared "
        "deviations, so the variance is too large.",
    ),
    Report(
        name="group_norm_bf16_reduction_coefficient",
        url="https://github.com/tenstorrent/tt-metal/pull/53858",
        operator="group_norm",
        kernel=compute_group_norm,
        dtype=torch.bfloat16,
        options={"groups": GROUP_COUNT, "eps": EPSILON},
        make_examples=make_group_norm_examples,
        true_cause="The mean and the variance are scaled by bf16(1/sqrt(N))**2 instead of 1/N, which "
        "biases both unless the element count N is a power of four.",
    ),
    Report(
        name="softmax_unmasked_tile_padding",
        url="https://github.com/tenstorrent/tt-metal/pull/20008",
        operator="softmax",
        kernel=compute_softmax,
        dtype=torch.bfloat16,
        options={},
        make_examples=make_no_examples,
        true_cause="The padding of a row to a multiple of 32 is not set to -inf, so it enters the "
        "maximum and the denominator as logits of zero.",
    ),
    Report(
        name="attention_softcap_after_mask",
        url="https://github.com/onnx/onnx/issues/7865",
        operator="attention",
        kernel=compute_capped_attention,
        dtype=torch.bfloat16,
        options={"softcap": SOFTCAP},
        make_examples=make_no_examples,
        true_cause="The softcap is applied after the mask, so future keys have a score of -softcap and "
        "receive weight when the visible scores are also near -softcap.",
    ),
    Report(
        name="attention_fp16_output_accumulator",
        url="https://github.com/ggml-org/llama.cpp/pull/17746",
        operator="attention",
        kernel=compute_tiled_attention,
        dtype=torch.float16,
        options={},
        make_examples=make_no_examples,
        true_cause="The unnormalized weighted sum of the values is accumulated in fp16, so it is rounded "
        "after each key tile and overflows for large values although the result is representable.",
    ),
    Report(
        name="rope_block_local_head_mask",
        url="https://github.com/NVIDIA/Megatron-LM/issues/7103",
        operator="rope",
        kernel=compute_rope,
        dtype=torch.bfloat16,
        options={"interleaved": True},
        make_examples=make_rope_examples,
        true_cause="The last, partial block of heads is unmasked, so the first heads of each later token "
        "are also rotated by the angles of the previous token.",
    ),
    Report(
        name="silu_clamped_sigmoid",
        url="https://github.com/sonos/tract/pull/2506",
        operator="silu",
        kernel=compute_silu,
        dtype=torch.bfloat16,
        options={},
        make_examples=make_no_examples,
        true_cause="Only the argument of the sigmoid is clamped, so below -18 the result is "
        "x * sigmoid(-18), which diverges instead of decaying to zero.",
    ),
    Report(
        name="wkv6_bf16_decay",
        url="https://github.com/osaurus-ai/vmlx-swift/pull/433",
        operator="wkv6",
        kernel=compute_wkv6,
        dtype=torch.bfloat16,
        options={},
        make_examples=make_no_examples,
        true_cause="The fp32 decay is rounded to bf16, so factors above about 0.998 become 1 and the "
        "error compounds with each token.",
    ),
]
