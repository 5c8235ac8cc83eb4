"""Results that are large enough to be screened get the verdicts that small ones do."""

import pytest
import ulpgate

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch
DTYPES = [torch.bfloat16, torch.float16]


def make_normal(*shape, dtype, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def get_stage(operator, *tensors, **options):
    try:
        return ulpgate.assert_conforms(operator, *tensors, **options)["stages"][0]
    except ulpgate.ConformanceError as error:
        return error.result["stages"][0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("depth", [64, 2048])
def test_one_wrong_element_of_a_linear_map_is_found(dtype, depth):
    x, weight = make_normal(256, depth, dtype=dtype), make_normal(700, depth, dtype=dtype, seed=1)
    output = (x.float() @ weight.float().T).to(dtype)
    stage = get_stage("linear", output, x, weight)
    assert (stage["verdict"], stage["differing"]) == (
        "conforming",
        int((output != ulpgate.linear(x, weight)).sum()),
    )
    # Within the worst-case bound of the longer sum.
    column = int(output[200].float().abs().argmin())
    output[200, column] += 0.05
    stage = get_stage("linear", output, x, weight)
    assert (stage["verdict"], stage["element"]["index"]) == ("wrong", [200, column])


def attend(q, k, v, window):
    distance = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    mask = (distance >= 0) & (distance <= window)
    inputs = (tensor.float() for tensor in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True).to(q.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [300, 1100])
def test_one_wrong_element_of_long_attention_is_found(dtype, window):
    q, k, v = (
        make_normal(1, heads, 1100, 32, dtype=dtype, seed=seed) for seed, heads in enumerate((4, 2, 2))
    )
    output = attend(q, k, v, window)
    stage = get_stage("attention", output, q, k, v, window=window)
    assert (stage["verdict"], stage["values"]) == ("wider", output.numel())
    assert stage["detail"].endswith("on a sample of rows")
    for value in (output[0, 3, 600, 5] + 5 * torch.finfo(dtype).eps, torch.nan):
        damaged = output.clone()
        damaged[0, 3, 600, 5] = value
        stage = get_stage("attention", damaged, q, k, v, window=window)
        assert (stage["verdict"], stage["element"]["index"]) == ("wrong", [0, 3, 600, 5])


def test_one_wrong_element_is_located_among_blocks_of_several_axes():
    def attend_to_all(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    inputs = [make_normal(2, 3, 601, 16, dtype=torch.bfloat16, seed=seed) for seed in range(3)]
    output = attend_to_all(*(x.float() for x in inputs)).bfloat16()
    output[1, 2, 590, 7] += 0.25
    stage = get_stage(attend_to_all, output, *inputs)
    assert (stage["verdict"], stage["element"]["index"]) == ("wrong", [1, 2, 590, 7])
    assert "row 590" in stage["detail"]
