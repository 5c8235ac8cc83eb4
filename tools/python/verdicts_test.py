"""assert_conforms on other people's arithmetic: no false pass, no false alarm, no false cause."""

import math

import numpy as np
import pytest
import ulpgate
from harness import BF16
from plain_kernels import (
    attend,
    get_finding,
    get_result,
    get_verdict_line,
    make_normal,
    run_recurrence,
    weigh_values,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
F16, F32 = np.float16, np.float32


def judge(*arguments, **options):
    return get_result(ulpgate.assert_conforms, *arguments, **options)


def multiply(x, weight):
    return x.astype(F32) @ weight.astype(F32).T


@pytest.fixture(scope="module")
def long_product():
    x, weight = make_normal((33, 17920), (64, 17920))
    return x, weight, multiply(x, weight)


# No false pass.


@pytest.mark.parametrize(("index", "value"), [(0, np.nan), (1, np.inf), (2, np.nan), (2, 2.0**57)])
def test_an_extreme_input_excuses_only_its_own_head(index, value):
    inputs = make_normal(*[(4, 32, 64)] * 3)
    inputs[index][3, -1, 0] = value
    assert judge("attention", attend(*inputs), *inputs)
    line = get_verdict_line(judge("attention", np.full((4, 32, 64), np.nan, BF16), *inputs))
    assert line.startswith("FAIL")
    assert "NaN or infinite from finite inputs" in line


def test_a_result_without_bounds_is_inconclusive():
    huge = (make_normal((4, 1280))[0].astype(F32) * 1e18).astype(BF16)
    nan = np.full((1, 4), np.nan, BF16)
    for name, x in (("rms_norm", huge), ("sigmoid", nan), ("softmax", nan)):
        result = judge(name, np.full_like(x, 7), x)
        assert (result.verdict, get_finding(result)["bounded"]) == ("inconclusive", 0)


def test_a_variant_does_not_turn_missing_bounds_into_a_pass():
    r, k, v, bonus = make_normal(*[(32, 1, 16)] * 3, (1, 16))
    v[-1, 0, 0] = np.nan
    assert not judge("wkv6", np.full(r.shape, 7, F32), r, k, v, np.full(r.shape, 0.9, F32), bonus)


def test_overflow_of_the_format_is_inconclusive_and_located():
    x, weight = np.ones((2, 8), F16), np.ones((3, 8), F16)
    x[1], weight[2] = 200, 100
    result = judge("linear", multiply(x, weight).astype(F16), x, weight)
    assert (result.verdict, get_finding(result)["first_overflow"]) == ("inconclusive", [1, 2])
    assert "overflows" in get_verdict_line(result)


@pytest.mark.parametrize("damage", ["row", "column", "value"])
def test_a_few_gross_errors_fail(long_product, damage):
    x, weight, y = long_product
    assert judge("linear", y.astype(BF16), x, weight)
    y = y.copy()
    if damage == "row":
        y[-1] = multiply(x[-1, :-8], weight[:, :-8])
    elif damage == "column":
        y[:, -1] = multiply(x[:, :-8], weight[-1, :-8])
    else:
        y.flat[np.abs(y - 13).argmin()] = 0
    assert get_finding(judge("linear", y.astype(BF16), x, weight))["verdict"] == "wrong"


def test_missing_terms_show_in_an_fp32_sum():
    x, weight = (np.abs(values) for values in make_normal((1, 11528), (8, 11528), dtype=F16))
    assert judge("linear", multiply(x, weight), x, weight, out_dtype=F32)
    short = (x[:, :-5].astype(float) @ weight[:, :-5].astype(float).T).astype(F32)
    assert "last 5 terms" in get_verdict_line(judge("linear", short, x, weight, out_dtype=F32))


@pytest.mark.parametrize("scale", [0, 2 / 128**0.5])
def test_a_common_offset_does_not_hide_a_wrong_scale(scale):
    q, k, v = (values.astype(F32) for values in make_normal(*[(2, 128, 128)] * 3))
    q, k, v = (values.astype(BF16) for values in (q + 8, k / 8 + 8, v))
    assert judge("attention", attend(q, k, v), q, k, v)
    assert judge("attention", attend(q, k, v, scale=scale), q, k, v).verdict == "fail"


@pytest.mark.parametrize(
    ("name", "shapes", "options", "message"),
    [
        ("rope", [(5, 2, 64), (5, 32), (5, 32)], {}, r"cos has shape \[5, 32\]"),
        ("rope", [(5, 5, 2, 8), (5, 8), (5, 8)], {}, r"expected \[T, heads, D\]"),
        ("wkv6", [(5, 2, 8)] * 4 + [(8, 2)], {}, r"bonus has shape \[8, 2\]"),
        ("wkv6", [(5, 2, 8)] * 4 + [(2, 8), (8, 8, 2)], {}, "state has shape"),
        ("group_norm", [(2, 6, 10)], {"groups": 4}, "groups=4"),
        ("rms_norm", [(4, 6), (2, 3)], {}, "expected one axis"),
        ("attention", [(2, 4, 8), (2, 4, 8), (1, 4, 16)], {}, "heads and length of k"),
        ("attention", [(2, 4, 8)] * 3 + [(3, 4)], {}, r"broadcasts to \[2, 4, 4\]"),
        ("linear", [(2, 4, 8), (3, 5, 8)], {}, "for a weight of shape"),
    ],
)
def test_a_shape_that_contradicts_the_layout_is_rejected(name, shapes, options, message):
    with pytest.raises(ulpgate.Error, match=message):
        getattr(ulpgate, name)(*make_normal(*shapes), **options)


# No false alarm.


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"softcap": 2.0},
        {"window": 9, "mask": np.arange(40) % 3 > 0},
        {"causal": False, "mask": np.arange(2 * 40).reshape(2, 1, 1, 40) % 7 > 1},
        {"mask": make_normal((4, 24, 40))[0]},
    ],
    ids=str,
)
def test_attention_options(options):
    q, k, v = make_normal((2, 4, 24, 48), (2, 2, 40, 48), (2, 2, 40, 32))
    expected = attend(q, k, v, **options)
    assert judge("attention", expected, q, k, v, **options)
    assert judge("attention", attend(q, k, v), q, k, v, **options).verdict == "fail"
    np.testing.assert_allclose(
        ulpgate.attention(q, k, v, **options).astype(F32), expected.astype(F32), atol=0.03
    )


@pytest.mark.parametrize("scales_query", [False, True])
def test_unfused_attention_may_round_large_scores_in_its_own_order(scales_query):
    q, k, v = (values.astype(F32) for values in make_normal(*[(2, 24, 96)] * 3))
    q, k, v, root = (np.array(values).astype(BF16) for values in (q + 4, k / 4 + 4, v, 96**0.5))
    products = ((q / root if scales_query else q).astype(F32) @ k.astype(F32).mT).astype(BF16)
    scores = (products if scales_query else products / root).astype(F32)
    y = weigh_values(np.exp(scores - scores.max(-1, keepdims=True)), v, BF16)
    assert judge("attention", y, q, k, v, causal=False)


def test_options_of_rope_softcap_gelu_and_the_recurrence():
    x, cos, sin = make_normal((8, 2, 16), (8, 16), (8, 16))
    halves = cos[:, None] * x + sin[:, None] * np.roll(x, 8, -1)
    assert judge("rope", halves, x, cos, sin, interleaved=False, require="exact")
    wide = x.astype(F32)
    assert judge("softcap", 2 * np.tanh(wide / 2), x, a=2, kind="tanh", require="conforming")
    gelu = wide / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)))
    assert judge("gelu", gelu.astype(BF16), x, approximate="tanh", require="conforming")

    r, k, v, bonus, state = make_normal(*[(8, 2, 16)] * 3, (2, 16), (2, 16, 16))
    inputs, state = (r, k, v, np.full(r.shape, 0.9, F32), bonus), state.astype(F32)
    assert judge("wkv6", run_recurrence(*inputs, state), *inputs, state, require="conforming")
    for used_state, cause in ((state.mT, "initial-state-transposed"), (None, "initial-state-ignored")):
        assert (
            get_finding(judge("wkv6", run_recurrence(*inputs, used_state), *inputs, state))["cause"] == cause
        )


def test_batched_weights_and_the_users_own_indices():
    x, weight = make_normal((2, 3, 5, 64), (3, 7, 64))
    y = (x.astype(F32) @ weight.astype(F32).mT).astype(BF16)
    assert judge("linear", y, x, weight)
    assert ulpgate.linear(x, weight)[1, 2].tobytes() == ulpgate.linear(x[1, 2], weight[2]).tobytes()
    y[1, 2, 4, 6] = 0
    assert get_finding(judge("linear", y, x, weight))["element"]["index"] == [1, 2, 4, 6]

    q, k, v = make_normal(*[(2, 3, 5, 16)] * 3)
    y = attend(q, k, v)
    y[1, 2, 4, 6] = 9
    finding = get_finding(judge("attention", y, q, k, v))
    assert finding["element"]["index"] == [1, 2, 4, 6]
    assert finding["largest_ulp"] <= 512


def test_a_bias_after_rounding_is_wider():
    x, weight, bias = make_normal((16, 256), (64, 256), (64,))
    finding = get_finding(judge("linear", multiply(x, weight).astype(BF16) + bias, x, weight, bias))
    assert (finding["verdict"], finding["cause"]) == ("wider", "bias-after-rounding")


def expect_narrower(cause, *arguments, **options):
    assert judge(*arguments, **options).verdict == "fail"
    result = judge(*arguments, require="narrower", **options)
    assert (result.verdict, get_finding(result)["verdict"], get_finding(result)["cause"]) == (
        "pass",
        "narrower",
        cause,
    )
    return get_finding(result)["cost"]


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize(("depth", "slice_count"), [(3328, 2), (3328, 3), (5120, 8), (17920, 16)])
def test_16_bit_partial_sums_are_narrower(dtype, depth, slice_count):
    x, weight = make_normal((16, depth), (32, depth), dtype=dtype)
    length = -(-depth // slice_count // 64) * 64
    parts = [multiply(x[:, k : k + length], weight[:, k : k + length]) for k in range(0, depth, length)]
    y = np.sum(np.array(parts).astype(dtype), 0, F32).astype(dtype)
    assert 1.2 < expect_narrower("16-bit-split-k", "linear", y, x, weight) < 1.7


@pytest.mark.parametrize(
    "slices",
    [np.array_split(np.arange(3328), 6), [np.flatnonzero(np.arange(3328) // 64 % 4 == i) for i in range(4)]],
    ids=["balanced", "interleaved"],
)
def test_slices_need_not_be_equal_or_contiguous(slices):
    x, weight = make_normal((16, 3328), (32, 3328))
    parts = [multiply(x[:, terms], weight[:, terms]).astype(BF16) for terms in slices]
    expect_narrower("16-bit-split-k", "linear", np.sum(parts, 0, F32).astype(BF16), x, weight)


def test_other_defaults_of_libraries_are_narrower():
    (x,) = make_normal((64, 256), scale=4)
    one = np.ones_like(x)
    expect_narrower("function-in-16-bit-steps", "silu", x * (one / (one + np.exp(-x))), x)
    powers = np.exp(x - x.max(-1, keepdims=True))
    total = powers.astype(F32).sum(-1, keepdims=True).astype(BF16)
    expect_narrower("softmax-in-16-bit-steps", "softmax", powers / total, x)

    (small,) = make_normal((64, 256), dtype=F16, scale=1e-4)
    expect_narrower(
        "function-with-absolute-error",
        "tanh",
        (1 - 2 / (np.exp(2 * small.astype(F32)) + 1)).astype(F16),
        small,
    )
    (weight,) = make_normal((32, 256), dtype=F16, scale=100)
    flushed = np.where(np.abs(small) < 2.0**-14, 0, small)
    expect_narrower(
        "subnormal-inputs-flushed", "linear", multiply(flushed, weight).astype(F16), small, weight
    )

    x, weight = make_normal((16, 256), (32, 256), dtype=F32)
    truncated = [(values.view(np.int32) & -8192).view(F32) for values in (x, weight)]
    assert expect_narrower("tf32-operands", "linear", multiply(*truncated), x, weight) > 1000


def test_a_16_bit_accumulator_stays_wrong():
    x, weight = make_normal((16, 2048), (32, 2048))
    total = np.zeros((16, 32), BF16)
    for k in range(0, 2048, 64):
        total = (total + multiply(x[:, k : k + 64], weight[:, k : k + 64])).astype(BF16)
    line = get_verdict_line(judge("linear", total, x, weight, require="narrower"))
    assert line.startswith("FAIL linear is wrong: the running sum is rounded to 16 bits after every 64 terms")


# No false cause.


def test_fitted_parameters_are_reported():
    q, k, v = make_normal(*[(4, 48, 64)] * 3)
    assert "near 0.127" in get_verdict_line(judge("attention", attend(q, k, v, scale=0.1275), q, k, v))
    truncated = (attend(q, k, v, out_dtype=F32).view(np.int32) & -65536).view(F32).astype(BF16)
    assert get_finding(judge("attention", truncated, q, k, v))["cause"] == "truncation"

    (x,) = make_normal((8, 256), scale=10)
    line = get_verdict_line(judge("softcap", ulpgate.softcap(x, c=7.25), x))
    assert "constant 7.5 is near 7.25" in line

    inputs = (*make_normal(*[(40, 2, 16)] * 3), np.full((40, 2, 16), 0.9, F32))
    (bonus,) = make_normal((2, 16))
    chunks = [run_recurrence(*(values[t : t + 12] for values in inputs), bonus) for t in range(0, 40, 12)]
    assert "after every 12 tokens" in get_verdict_line(judge("wkv6", np.concatenate(chunks), *inputs, bonus))


def test_a_result_in_another_layout_is_named():
    x, weight = make_normal((16, 64), (64, 64))
    assert (
        get_finding(judge("linear", ulpgate.linear(x, weight.T), x, weight))["cause"] == "weight-transposed"
    )
    inputs = make_normal(*[(1, 32, 4, 64)] * 3)
    y = attend(*(values.swapaxes(1, 2) for values in inputs)).swapaxes(1, 2)
    assert get_finding(judge("attention", y, *inputs))["cause"] == "heads-and-tokens-swapped"


def test_without_a_cause_the_symptom_is_described():
    def describe(*arguments, **options):
        finding = get_finding(judge(*arguments, **options))
        assert (finding["verdict"], finding["cause"]) == ("wrong", None)
        return finding["detail"]

    x, weight = make_normal((4, 7), (30, 7))
    y = ulpgate.linear(x, weight).copy()
    y[:, 28:] = 0
    assert "8 values are zero, from column 28 on" in describe("linear", y, x, weight)

    x[0, 0] = np.nan
    y = np.nan_to_num(multiply(x, weight)).astype(BF16)
    assert "finite in place of NaN" in describe("linear", y, x, weight, require="narrower")

    x = np.arange(-16, 16, 0.125).astype(BF16)
    y = np.where(x > 10, np.nan, ulpgate.gelu(x, approximate="tanh")).astype(BF16)
    assert "NaN or infinite from finite inputs" in describe("gelu", y, x)

    (x,) = make_normal((16, 512), dtype=F16)
    factors = 1 + np.linspace(-3e-3, 3e-3, 16)[np.random.default_rng(0).permutation(16), None]
    y = (ulpgate.rms_norm(x.astype(F32)) * factors).astype(F16)
    assert "right up to a factor, from 0.997" in describe("rms_norm", y, x)
