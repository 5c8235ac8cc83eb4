"""Kernels judged by a PyTorch function."""

import pytest
import ulpgate

torch = pytest.importorskip("torch")
F = torch.nn.functional
pytestmark = pytest.mark.torch


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def make_normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def get_failure(check, *args, **options):
    with pytest.raises(ulpgate.ConformanceError) as error:
        check(*args, **options)
    return error.value.result


def normalize(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def add_and_normalize(x, residual, weight):
    total = x + residual
    return weight * normalize(total.float()).to(x.dtype), total


def write_slices(x):
    y = torch.zeros_like(x)
    y[:, ::2] = x[:, 1::2] * 3
    y[1:3, 1::2] += x[0, ::2].exp()
    return y.mul_(0.3)


def write_through_view(x):
    y = x.exp()
    y.T[2].neg_()
    return y


def run_recurrence(x):
    state, states = torch.zeros_like(x[0]), []
    for row in x:
        state = state * row.sigmoid() + row
        states.append(state)
    return torch.stack(states)


FORMULAS = {
    "slices": write_slices,
    "view": write_through_view,
    "loop": run_recurrence,
    "out": lambda x: torch.mul(x, x, out=torch.empty_like(x)),
    "permute": lambda x: x.tanh().view(2, 3, 4, 2).permute(2, 0, 3, 1).reshape(8, 6) * 3,
    "expand": lambda x: x.exp()[:, None, 2:5].expand(6, 2, 3) + x[:2, :3],
    "unfold": lambda x: x.exp().unfold(1, 3, 2).sum(-1),
    "diagonal": lambda x: x.exp().diagonal(1) * 3,
    "index": lambda x: x.exp()[torch.tensor([4, 0, 4])][:, [1, 7]],
    "mask": lambda x: x.exp()[torch.arange(6) % 2 == 0],
    "gather": lambda x: x.exp().gather(1, torch.arange(6)[:, None]),
    "flip and roll": lambda x: x.exp().flip(0).roll(3, 1).repeat(2, 1),
    "repeat_interleave": lambda x: x.exp().repeat_interleave(2, 0),
    "pad": lambda x: F.pad(x.exp(), (1, 2, 0, 1), value=0.5),
    "tril": lambda x: x.exp().tril(1),
    "where": lambda x: torch.where((x > 0.1) & ~(x > 1), x * 3, x.exp()),
    "clamp": lambda x: (x * 3).clamp(-0.7, 1.1).abs(),
    "extrema": lambda x: (x * 3).amax(0) - (x * 3).min(0).values,
    "cumsum": lambda x: x.cumsum(0),
    "variance": lambda x: x.var(1) + x.std(1) + x.norm(dim=1),
    "logsumexp": lambda x: x.logsumexp(0),
    "log_softmax": lambda x: x.log_softmax(0),
    "cross_entropy": lambda x: F.cross_entropy(x, torch.tensor([1, 0, -100, 7, 2, 2])),
    "softplus": lambda x: F.softplus(x) + F.mish(x) + F.elu(x) + F.leaky_relu(x) + F.hardswish(x),
    "logsigmoid": F.logsigmoid,
    "glu": F.glu,
    "lerp": lambda x: torch.lerp(x, x.exp(), 0.3).addcmul(x, x, value=2),
    "einsum": lambda x: torch.einsum("ik,jk,j->ij", x, x, x[:, 0]),
    "rms_norm": lambda x: F.rms_norm(x, (8,), x[0], 1e-3),
    "layer_norm": lambda x: F.layer_norm(x, (8,), x[0], x[1]),
    "group_norm": lambda x: F.group_norm(x, 2, x[0], x[1]),
    "normalize": F.normalize,
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True),
    "convolution": lambda x: F.conv1d(x[None], x[:, None, :3], x[:, 0], padding=2, groups=6),
    "strided convolution": lambda x: F.conv2d(x.view(1, 2, 4, 6), x[:3].view(3, 2, 2, 2), stride=2),
    "index_add": lambda x: x.index_add(0, torch.tensor([1, 1, 4]), x[:3].exp()),
    "round": lambda x: (x * 4).round() + (x * 4).ceil() - (x * 4).to(torch.int8),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_captured_formula_has_pytorchs_values(name):
    x = make_normal(6, 8, dtype=torch.float32)
    original = x.clone()
    expected = FORMULAS[name](x.double()).float()
    torch.testing.assert_close(ulpgate.exact(FORMULAS[name], x), expected, rtol=1e-5, atol=1e-5)
    assert torch.equal(x, original)


@pytest.mark.parametrize("name", FORMULAS)
def test_pytorchs_result_passes_and_one_changed_value_fails(name):
    x = make_normal(6, 8)
    output = FORMULAS[name](x).clone(memory_format=torch.contiguous_format)
    ulpgate.assert_conforms(FORMULAS[name], output, x)
    output.view(-1)[-1] += 1 + 2 * output.abs().max()
    assert get_failure(ulpgate.assert_conforms, FORMULAS[name], output, x).verdict == "fail"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_exact_rounds_each_step_correctly(dtype):
    x = torch.arange(65536).to(torch.int16).view(dtype).view(256, 256)
    x = x.masked_fill(~x.isfinite(), 0)
    assert torch.equal(ulpgate.exact(F.silu, x), ulpgate.silu(x))
    a, b = make_normal(2, 16, 300, dtype=dtype)
    assert torch.equal(ulpgate.exact(lambda a, b: (a @ b.T).tanh(), a, b), ulpgate.tanh(ulpgate.linear(a, b)))


def test_each_output_of_a_tuple_is_judged():
    inputs = (*make_normal(2, 8, 512), make_normal(512))
    normalized, total = add_and_normalize(*inputs)
    ulpgate.assert_conforms(add_and_normalize, (normalized, total), *inputs)
    failure = get_failure(ulpgate.assert_conforms, add_and_normalize, (normalized, inputs[0]), *inputs)
    assert "output 1 of add_and_normalize is wrong: the add at formulas_test.py" in str(failure)
    with pytest.raises(ulpgate.Error, match="returns 2 tensors, and the output has 1"):
        ulpgate.assert_conforms(add_and_normalize, normalized, *inputs)


@pytest.mark.parametrize(
    ("formula", "operator"),
    [
        (lambda x: torch.special.i0(x), "i0"),
        (lambda x: torch.fft.fft(x.float()).real, "fft"),
        (lambda x: x * torch.rand_like(x), "rand_like"),
        (lambda x: x.exp().sort().values.cummax(0).values, "sort|cummax"),
    ],
)
def test_an_unsupported_operator_is_refused_by_name(formula, operator):
    x = make_normal(4, 8)
    with pytest.raises(ulpgate.Error, match=f"uses .*({operator})"):
        ulpgate.assert_conforms(formula, formula(x), x)


def test_a_scalar_that_leaves_the_formula_brings_no_false_alarm():
    def scale_to_unit(x):
        return x / (x * 3).abs().max().item()

    x = make_normal(8, 64)
    ulpgate.assert_conforms(scale_to_unit, scale_to_unit(x), x)


def test_one_wrong_value_among_millions_is_found():
    gate, up = make_normal(2, 1024, 2048)
    output = (F.silu(gate.float()) * up).bfloat16()
    ulpgate.assert_conforms(lambda g, u: F.silu(g) * u, output, gate, up)
    output[517, 1301] = output[517, 1301] * 1.5 + 0.1
    failure = get_failure(ulpgate.assert_conforms, lambda g, u: F.silu(g) * u, output, gate, up)
    assert "row 517" in str(failure)
    assert "column 1301" in str(failure)


def test_a_formula_that_is_mostly_nan_is_inconclusive():
    x = -make_normal(8, 64).abs()
    assert get_failure(ulpgate.assert_conforms, torch.log, x.log(), x).verdict == "inconclusive"


def test_a_narrow_phase_or_running_sum_is_wrong_and_narrow_steps_are_narrower():
    def rotate(x, round_phase=lambda phase: phase):
        phase = torch.arange(len(x))[:, None] * 0.9 ** torch.arange(x.shape[1])
        return (x * round_phase(phase).cos()).to(x.dtype)

    def accumulate(x, dtype=torch.float32):
        return sum(x.to(dtype).unbind()).to(x.dtype)

    x = make_normal(200, 64)
    for formula, output, cause in [
        (rotate, rotate(x, lambda phase: phase.bfloat16().float()), "multiply .* is rounded to bf16"),
        (accumulate, accumulate(x, torch.bfloat16), "each fp32 running sum is rounded to bf16"),
    ]:
        with pytest.raises(ulpgate.ConformanceError, match=f"wrong: .*{cause}"):
            ulpgate.assert_conforms(formula, output, x, require="narrower")
    result = ulpgate.assert_conforms(
        lambda x: normalize(x.float().exp() - 1).to(x.dtype), normalize(x.exp() - 1), x, require="narrower"
    )
    assert "narrower" in str(result)


def test_the_formulas_rounding_of_large_scores_does_not_hide_a_fault():
    def attend(q, k, v, window=200):
        distance = torch.arange(len(q))[:, None] - torch.arange(len(k))
        scores = (q @ k.T / 8).masked_fill((distance < 0) | (distance > window), -torch.inf)
        return scores.softmax(-1) @ v

    q, k, v = make_normal(3, 256, 64)
    inputs = (q / 4 + 4, k / 8 + 6, v)
    wide = [x.float() for x in inputs]
    ulpgate.assert_conforms(attend, attend(*wide).bfloat16(), *inputs)
    assert "mask" in str(get_failure(ulpgate.assert_conforms, attend, attend(*wide, 199).bfloat16(), *inputs))


class Normalize(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, factor):
        context.save_for_backward(x, weight)
        context.factor = factor
        return (normalize(x.float()) * weight).to(x.dtype)

    @staticmethod
    def backward(context, gradient):
        x, weight = (tensor.float() for tensor in context.saved_tensors)
        inverse = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        scaled = gradient * weight
        projection = context.factor * x * inverse**2 * (scaled * x).mean(-1, keepdim=True)
        return inverse * (scaled - projection), (gradient * x * inverse).sum(0), None


def scale_normalized(x, weight):
    return weight * normalize(x.float()).to(x.dtype)


def test_gradients_are_judged():
    examples = make_normal(8, 96), make_normal(96)
    ulpgate.check_kernel(scale_normalized, lambda *a: Normalize.apply(*a, 1), *examples, grad=True)
    ulpgate.check_kernel(scale_normalized, lambda *a: Normalize.apply(*a, 0), *examples)
    failure = get_failure(
        ulpgate.check_kernel, scale_normalized, lambda *a: Normalize.apply(*a, 0), *examples, grad=True
    )
    assert "the gradient of x is wrong" in str(failure)


def test_flash_attentions_gradients_pass():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    ulpgate.check_kernel(attend, attend, *make_normal(3, 1, 1, 40, 32), grad=True, contiguous=True)


def test_hard_inputs_show_what_the_examples_hide():
    def use_other_epsilon(x, weight):
        return (normalize(x.float(), 1e-5) * weight).to(x.dtype)

    def ignore_strides(x, weight):
        return scale_normalized(x.as_strided(x.shape, (x.shape[1], 1)), weight)

    examples = make_normal(8, 256), make_normal(256)
    ulpgate.assert_conforms(scale_normalized, use_other_epsilon(*examples), *examples)
    assert "not 1e-06" in str(
        get_failure(ulpgate.check_kernel, scale_normalized, use_other_epsilon, *examples)
    )
    assert "in memory" in str(get_failure(ulpgate.check_kernel, scale_normalized, ignore_strides, *examples))
    ulpgate.check_kernel(scale_normalized, ignore_strides, *examples, contiguous=True)


FP8_DTYPES = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.mark.parametrize("dtype", FP8_DTYPES)
def test_a_cast_to_fp8_has_pytorchs_values(dtype):
    x = torch.arange(65536).to(torch.int16).view(torch.bfloat16)
    x = x[x.isfinite()]
    actual = ulpgate.exact(lambda x: x.to(dtype), x)
    torch.testing.assert_close(actual.float(), x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FP8_DTYPES)
@pytest.mark.parametrize("block", [(32, 256), (1, 256), (1, 128), (16, 128)])
def test_quantization_with_any_scales_is_judged(dtype, block):
    limit = torch.finfo(dtype).max

    def quantize(x, headroom=1.0):
        blocks = x.float().view(32 // block[0], block[0], 256 // block[1], block[1])
        scale = blocks.abs().amax((1, 3), keepdim=True) / limit
        return (blocks / (scale * headroom)).clamp(-limit, limit).to(dtype).view(32, 256), scale

    x = make_normal(32, 256)
    ulpgate.assert_conforms(quantize, quantize(x), x)
    assert get_failure(ulpgate.assert_conforms, quantize, quantize(x, 1.1), x).verdict == "fail"


def test_a_16_bit_accumulator_of_fp8_products_is_wrong():
    x, weight = make_normal(2, 32, 2048, dtype=torch.float8_e4m3fn)
    total = torch.zeros(32, 32, dtype=torch.bfloat16)
    for a, b in zip(x.float().split(32, 1), weight.float().split(32, 1), strict=True):
        total = (total + a @ b.T).bfloat16()
    failure = get_failure(ulpgate.assert_conforms, "linear", total, x, weight, require="narrower")
    assert "bf16 accumulator, rounded every 32 terms" in str(failure)


@pytest.mark.parametrize("scale", [1.0, 0.0123])
def test_a_cast_in_the_formula_does_not_hide_a_16_bit_accumulator(scale):
    def multiply(x, weight, sum_dtype=torch.float32):
        codes = [(operand.float() / scale).to(torch.float8_e4m3fn).float() for operand in (x, weight)]
        if sum_dtype == torch.float32:
            return (codes[0] @ codes[1].T * scale**2).bfloat16()
        total = torch.zeros(32, 32, dtype=sum_dtype)
        for a, b in zip(*(operand.split(32, 1) for operand in codes), strict=True):
            total = (total + a @ b.T).to(sum_dtype)
        return (total.float() * scale**2).bfloat16()

    inputs = make_normal(2, 32, 2048)
    ulpgate.assert_conforms(multiply, multiply(*inputs), *inputs)
    failure = get_failure(
        ulpgate.assert_conforms, multiply, multiply(*inputs, torch.bfloat16), *inputs, require="narrower"
    )
    assert "bf16 accumulator" in str(failure)


def test_truncation_is_wrong_even_where_narrow_steps_would_be_as_far_off():
    def scale(x, gain):
        return normalize(x.float()) * (1 + gain.float())

    inputs = make_normal(64, 2304, dtype=torch.float16) / 200, make_normal(2304, dtype=torch.float16) / 3
    output = (scale(*inputs).view(torch.int32) >> 13 << 13).view(torch.float32).half()
    failure = get_failure(
        ulpgate.assert_conforms, lambda *a: scale(*a).half(), output, *inputs, require="narrower"
    )
    assert "truncation" in str(failure)


@pytest.mark.parametrize("promotion_interval", [128, 2048])
def test_13_bit_sums_are_narrower(promotion_interval):
    def truncate(values, largest):
        unit = torch.exp2(torch.frexp(largest)[1] - 14.0)
        return (values / unit).trunc() * unit

    def get_binade(values):
        return torch.exp2(torch.frexp(values)[1].clamp(min=-5) - 1.0) * (values != 0)

    x, weight = make_normal(2, 16, 2048).abs().to(torch.float8_e4m3fn)
    products = x.double()[:, None] * weight.double()
    binades = get_binade(x.double())[:, None] * get_binade(weight.double())
    total = 0
    for first in range(0, 2048, promotion_interval):
        run = torch.zeros(16, 16, 1, dtype=torch.float64)
        for k in range(first, first + promotion_interval, 32):
            largest = torch.maximum(binades[..., k : k + 32].amax(-1, keepdim=True), run)
            run = truncate(torch.cat([products[..., k : k + 32], run], -1), largest).sum(-1, keepdim=True)
            run = truncate(run, run)
        total += run[..., 0].float()
    assert "13 bits" in str(ulpgate.assert_conforms("linear", total, x, weight, require="narrower"))
    assert get_failure(ulpgate.assert_conforms, "linear", total, x, weight).verdict == "fail"


def test_a_call_in_the_form_of_assert_close_is_explained():
    def add(a, b):
        return a + b

    x = make_normal(4, 8)
    for call, message in [
        (lambda: ulpgate.assert_conforms(x, x), "the reference has type Tensor"),
        (
            lambda: ulpgate.assert_conforms(add, x, x),
            r"argument: 'b'; expected assert_conforms\(reference, output",
        ),
        (lambda: ulpgate.assert_conforms(add, x + x, x, x, atol=0.01), "no tolerance"),
        (lambda: ulpgate.assert_conforms(add, *[x.float().numpy()] * 3), "NumPy array"),
        (lambda: ulpgate.check_kernel(add, add, (x, x)), r"expected check_kernel\(reference, kernel"),
        (
            lambda: ulpgate.validate(torch.nn.Identity()),
            "the model has type Identity; expected a checkpoint's path",
        ),
    ]:
        with pytest.raises(ulpgate.Error, match=message):
            call()
