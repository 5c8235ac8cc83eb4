"""PyTorch's CUDA tensors, on a real GPU."""

import pytest
import ulpgate
from harness import FIXTURES

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def assert_same_bits(expected, actual):
    assert (actual.device.type, actual.dtype, actual.shape) == ("cuda", expected.dtype, expected.shape)
    assert torch.equal(*(x.cpu().contiguous().reshape(-1).view(torch.uint8) for x in (expected, actual)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_operators_have_the_cpus_bits_at_real_sizes(dtype):
    torch.manual_seed(0)
    x, weight = torch.randn(600, 5120).to(dtype), (torch.randn(3001, 5120) / 64).to(dtype)
    x[:, ::100] *= 50
    q, k = torch.randn(2, 8, 700, 128).to(dtype), torch.randn(2, 700, 2, 128).to(dtype).transpose(1, 2)
    heads = x[:64].view(64, 80, 64)
    for function, *inputs in [
        (ulpgate.linear, x, weight),
        (ulpgate.linear, x[:1], weight),
        (ulpgate.linear, x[:, 1:], weight[:, :-1], weight[:, 0]),
        (ulpgate.layer_norm, x, weight[0], weight[1]),
        (ulpgate.softmax, x),
        (ulpgate.softmax, x.float()),
        (ulpgate.gelu, x.float()),
        (ulpgate.softcap, x),
        (ulpgate.attention, q, k, k),
        (ulpgate.wkv6, heads, heads, heads, heads.float().sigmoid(), heads[0]),
    ]:
        assert_same_bits(function(*inputs), function(*(tensor.cuda() for tensor in inputs)))


def test_an_operator_runs_on_the_current_stream():
    x = torch.zeros(4096, 4096, dtype=torch.bfloat16, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        ulpgate.relu2(x)  # compiles the kernel
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        result = ulpgate.relu2(x.add_(3)).cpu()
    assert (result == 9).all()


@pytest.mark.parametrize("name", ["limite-a", "rwkv6-a"])
def test_a_model_yields_cuda_tensors(name):
    expected, actual = (
        ulpgate.Model(FIXTURES / name, as_torch=True, device=device).trace(range(20))
        for device in ("cpu", "cuda")
    )
    assert expected.keys() == actual.keys()
    for stage in expected:
        assert_same_bits(expected[stage], actual[stage])
