"""What check_kernel tries, and what it reports of a failure."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import ulpgate
from harness import BF16
from plain_kernels import (
    attend,
    compute_scores,
    get_finding,
    get_result,
    get_verdict_line,
    make_normal,
    run_recurrence,
    weigh_values,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
F32 = np.float32
DECODING = make_normal((2, 3, 16), (1, 40, 16), (1, 40, 16))


@pytest.fixture
def check(tmp_path):
    return partial(get_result, ulpgate.check_kernel, save_to=tmp_path)


def normalize(x, gain, divisor_offset=0, eps=1e-6):
    wide = x.astype(F32)
    mean_square = (wide * wide).sum(-1, keepdims=True) / F32(x.shape[-1] + divisor_offset)
    return (wide / np.sqrt(mean_square + F32(eps)) * gain.astype(F32)).astype(x.dtype)


def test_optional_inputs_are_tried_if_the_signature_names_them(check):
    x, weight = make_normal((4, 64), (16, 64))
    result = check("linear", lambda x, weight: ulpgate.linear(x, weight), x, weight)
    assert (result.verdict, result["untried"]) == ("pass", ["a bias"])
    result = check("linear", lambda x, weight, bias=None: ulpgate.linear(x, weight), x, weight)
    assert get_finding(result)["cause"] == "bias-missing"

    assert check("attention", lambda q, k, v, mask: attend(q, k, v, mask=mask), *DECODING)
    assert not check("attention", lambda q, k, v, mask: attend(q, k, v), *DECODING)
    result = check("attention", lambda q, k, v, *, mask: attend(q, k, v, mask=mask.astype(F32)), *DECODING)
    assert (result.verdict, result["untried"][0].startswith("a boolean mask")) == ("pass", True)
    batch = [np.stack([values] * 2) for values in DECODING]
    assert not check("attention", lambda q, k, v, mask: attend(q, k, v, mask=mask[:1]), *batch)

    inputs = (*make_normal(*[(4, 2, 8)] * 3), np.full((4, 2, 8), 0.5, F32), *make_normal((2, 8)))
    assert check("wkv6", run_recurrence, *inputs)["untried"] == []

    def ignore_state(r, k, v, decay, bonus, initial_state=None):
        return run_recurrence(r, k, v, decay, bonus)

    assert get_finding(check("wkv6", ignore_state, *inputs))["cause"] == "initial-state-ignored"


def test_trials_keep_the_examples_widths_and_batch(check):
    shapes = set()

    def kernel(q, k, v):
        shapes.add((q.shape[:2], q.shape[3], k.shape[:2], v.shape[3], q.shape[2] == k.shape[2]))
        return attend(q, k, v)

    assert check("attention", kernel, *make_normal((2, 2, 5, 24), (2, 1, 5, 24), (2, 1, 5, 8)))
    assert shapes == {((2, 2), 24, (2, 1), 8, True)}


def test_images_share_a_gain_for_each_channel(check):
    def kernel(x, weight, bias):
        assert x.shape[1:] == (6, 3, 5)
        return ulpgate.group_norm(x, weight, bias, groups=2)

    assert check("group_norm", kernel, *make_normal((2, 6, 3, 5), (6,), (6,)), groups=2, require="exact")


def attend_without_maximum(q, k, v):
    return weigh_values(np.exp(compute_scores(q, k)), v, q.dtype)


def attend_with_finite_sentinel(q, k, v):
    scores = compute_scores(q, k)
    powers = np.exp(scores - scores.max(-1, keepdims=True).clip(-5e3))
    return np.nan_to_num(weigh_values(powers, v, F32)).astype(q.dtype)


def attend_from_top_left(q, k, v):
    return attend(q, k[..., : q.shape[-2], :], v[..., : q.shape[-2], :])


def attend_to_first_keys(q, k, v):
    return attend(q, k, v, mask=np.arange(k.shape[-2]) < 256)


@pytest.mark.parametrize(
    ("kernel", "options", "text"),
    [
        (attend_without_maximum, {}, "NaN"),
        (attend_with_finite_sentinel, {}, "are zero"),
        (attend_from_top_left, {}, "(causal-mask-top-left)"),
        (attend_to_first_keys, {}, "a key count of 256 passes and a key count of 257 fails"),
        (partial(attend, window=1025), {"window": 1024}, "(window-one-long)"),
    ],
)
def test_faults_of_attention_are_reached(check, kernel, options, text):
    line = get_verdict_line(check("attention", kernel, *DECODING, **options))
    assert line.startswith("FAIL")
    assert text in line


def test_a_fully_masked_block_is_tried(check):
    def kernel(x):
        has_empty_block = np.isneginf(x[:, :64].astype(F32)).all(-1, keepdims=True)
        return np.where(has_empty_block, np.nan, ulpgate.softmax(x)).astype(x.dtype)

    assert "NaN" in get_verdict_line(check("softmax", kernel, *make_normal((2, 512))))


def test_a_function_gets_every_input(check):
    result = check("silu", lambda x: np.where(x == 8.5625, 0, ulpgate.silu(x)).astype(BF16), dtype=BF16)
    assert "8.562" in get_verdict_line(result)


def test_strided_inputs_are_tried_unless_the_kernel_rejects_them(check):
    examples = make_normal((4, 32), (32,))

    def ignore_strides(x, gain):
        return normalize(np.lib.stride_tricks.as_strided(x, strides=(x.strides[0], x.itemsize)), gain)

    def require_contiguous(x, gain):
        assert x.flags.c_contiguous
        return normalize(x, gain)

    assert get_finding(check("rms_norm", ignore_strides, *examples, eps=1e-6))["cause"] == "memory-layout"
    assert check("rms_norm", ignore_strides, *examples, eps=1e-6, contiguous=True)
    result = check("rms_norm", require_contiguous, *examples, eps=1e-6)
    assert result.passed
    assert "transposed inputs, which the kernel rejects" in result["untried"]


def test_a_rejected_length_is_inconclusive(check):
    def kernel(x):
        if len(x) > 64:
            raise ValueError("too many rows")
        return ulpgate.softmax(x)

    (x,) = make_normal((4, 32))
    result = check("softmax", kernel, x)
    assert result.verdict == "inconclusive"
    assert "ValueError: too many rows" in str(result)
    assert check("softmax", kernel, x, fixed_shapes=True)
    with pytest.raises(ZeroDivisionError):
        check("softmax", lambda x: 1 // 0, x)


def test_repeatability_and_batch_invariance_can_be_required(check):
    random = np.random.default_rng(0)

    def add_in_order(x, weight, order):
        return np.cumsum(x[:, None, order].astype(F32) * weight[:, order], -1)[..., -1].astype(x.dtype)

    def shuffle_terms(x, weight):
        return add_in_order(x, weight, random.permutation(x.shape[1]))

    def reverse_in_large_batches(x, weight):
        return add_in_order(x, weight, slice(None, None, -1 if len(x) >= 256 else 1))

    examples = make_normal((4, 512), (32, 512), dtype=np.float16)
    assert "bits change between runs" in get_verdict_line(check("linear", shuffle_terms, *examples))
    assert check("linear", shuffle_terms, *examples, repeatable=True).verdict == "fail"
    result = check("linear", reverse_in_large_batches, *examples, repeatable=True)
    assert (result.verdict, result["batch_invariant"]) == ("pass", False)
    assert check("linear", reverse_in_large_batches, *examples, batch_invariant=True).verdict == "fail"


def test_a_failure_is_shrunk_saved_and_replayed(check, tmp_path):
    def write_one_tile(x, weight):
        y = ulpgate.linear(x, weight).copy()
        y[64:] = 0
        return y

    result = check("linear", write_one_tile, dtype=np.float16)
    assert result["conditions"] == ["M = 64 passes and M = 65 fails"]
    assert result["smallest_inputs"].endswith("[65, 1], [1, 1]")
    assert Path(result["saved_inputs"]).parent == tmp_path
    assert f"ulpgate.replay({result['saved_inputs']!r}, kernel)" in str(result)
    assert get_result(ulpgate.replay, result["saved_inputs"], write_one_tile).verdict == "fail"
    assert ulpgate.replay(result["saved_inputs"], ulpgate.linear)


def test_a_trial_that_is_merely_inexact_is_saved_too(check):
    result = check("rms_norm", normalize, *make_normal((4, 512), (512,)), eps=1e-6, require="exact")
    assert not get_result(ulpgate.replay, result["saved_inputs"], normalize, require="exact")


def test_a_failure_that_cannot_be_saved_keeps_its_verdict(check, tmp_path):
    (tmp_path / "file").touch()
    result = check("tanh", ulpgate.sigmoid, *make_normal((1, 8)), save_to=tmp_path / "file")
    assert (result.verdict, result["saved_inputs"]) == ("fail", None)
    assert "could not be saved" in str(result)


def test_a_saved_case_keeps_its_options_and_its_mask(check):
    result = check("attention", lambda q, k, v, mask: attend(q, k, v, mask=mask), *DECODING, softcap=3)
    assert not get_result(ulpgate.replay, result["saved_inputs"], lambda *x: attend(*x[:3], mask=x[3]))
    assert ulpgate.replay(result["saved_inputs"], lambda *x: attend(*x[:3], mask=x[3], softcap=3))


def test_a_cause_must_explain_every_failing_trial(check):
    examples = make_normal((4, 64), (64,))
    result = check("rms_norm", partial(normalize, eps=1e-5), *examples, eps=1e-6)
    assert "epsilon is near 1e-05" in get_verdict_line(result)
    result = check("rms_norm", partial(normalize, divisor_offset=-1), *examples, eps=1e-6)
    assert result.verdict == "fail"
    assert "epsilon" not in get_verdict_line(result)

    def skip_last_outputs(x, weight):
        y = ulpgate.linear(x, weight).copy()
        y[:, len(weight) // 4 * 4 :] = 0
        return y

    finding = get_finding(check("linear", skip_last_outputs, dtype=BF16))
    assert finding["cause"] is None
    assert "are zero" in finding["detail"]
