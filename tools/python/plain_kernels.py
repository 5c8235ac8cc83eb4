"""Correct kernels in NumPy's fp32, and the helpers of the tests that judge them."""

import math

import numpy as np
import ulpgate
from harness import BF16


def make_normal(*shapes, dtype=BF16, scale=1):
    random = np.random.default_rng(0)
    return [(scale * random.standard_normal(shape)).astype(dtype) for shape in shapes]


def get_result(function, *arguments, **options):
    """The result, whether or not it passes."""
    try:
        return function(*arguments, **options)
    except ulpgate.ConformanceError as error:
        return error.result


def get_finding(result):
    return result.data.get("worst") or result["stages"][0]


def get_verdict_line(result):
    return next(line for line in str(result).splitlines() if line.startswith(result.verdict.upper()))


def compute_scores(q, k, *, mask=None, scale=None, causal=True, window=None, softcap=None):
    keys = np.repeat(k.astype(np.float32), q.shape[-3] // k.shape[-3], -3)
    scores = q.astype(np.float32) @ keys.mT * np.float32(q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(np.float32)
    age = np.arange(k.shape[-2])[-q.shape[-2] :, None] - np.arange(k.shape[-2])
    return np.where((age < 0) | (age > (window or math.inf)), -np.inf, scores) if causal else scores


def weigh_values(powers, v, dtype):
    values = np.repeat(v.astype(np.float32), powers.shape[-3] // v.shape[-3], -3)
    return (powers / powers.sum(-1, keepdims=True) @ values).astype(dtype)


def attend(q, k, v, *, out_dtype=None, **options):
    scores = compute_scores(q, k, **options)
    return weigh_values(np.exp(scores - scores.max(-1, keepdims=True)), v, out_dtype or q.dtype)


def run_recurrence(r, k, v, decay, bonus, state=None):
    r, k, v, bonus = (values.astype(np.float32) for values in (r, k, v, bonus))
    state, outputs = 0 if state is None else state, []
    for t in range(len(r)):
        update = k[t, :, :, None] * v[t, :, None]
        outputs.append((r[t, :, :, None] * (bonus[..., None] * update + state)).sum(1))
        state = update + decay[t, :, :, None] * state
    return np.stack(outputs)
