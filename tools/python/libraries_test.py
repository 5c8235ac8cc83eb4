"""The judge on the real output of JAX, ONNX Runtime, MLX and compiled PyTorch: `./dev full libraries`."""

import numpy as np
import pytest
import ulpgate
from harness import BF16
from plain_kernels import get_finding, make_normal

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
SHAPES = {
    "linear": [(5, 1280), (64, 1280), (64,)],
    "rms_norm": [(5, 1280), (1280,)],
    "layer_norm": [(5, 1280), (1280,), (1280,)],
    "attention": [(1, 4, 33, 64), (1, 2, 33, 64), (1, 2, 33, 64)],
}


def expect_verdict(name, kernel, dtype, cause, **options):
    """On normal inputs the verdict is narrower with this cause, or without one at least wider.

    The hard inputs may show more of a library's defaults, but nothing that is wrong.
    """
    inputs = make_normal(*SHAPES.get(name, [(16, 1000)]), dtype=dtype, scale=1 if name in SHAPES else 4)
    result = ulpgate.assert_conforms(name, kernel(*inputs), *inputs, require="narrower", **options)
    finding = get_finding(result)
    assert (finding["cause"] if finding["verdict"] == "narrower" else None) == cause
    assert ulpgate.check_kernel(name, kernel, *inputs, require="narrower", **options)


STEPS = "function-in-16-bit-steps"


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize(
    ("name", "cause", "options"),
    [
        ("linear", None, {}),
        ("attention", None, {}),
        ("tanh", None, {}),
        ("sigmoid", STEPS, {}),
        ("silu", STEPS, {}),
        ("gelu", STEPS, {}),
        ("gelu", STEPS, {"approximate": "tanh"}),
        ("softmax", "softmax-in-16-bit-steps", {}),
    ],
)
def test_jax(name, cause, options, dtype):
    import jax

    if name == "attention" and dtype == np.float16:
        pytest.skip("JAX has no fp16 attention on a CPU")

    def attend(*inputs):
        swapped = (values.swapaxes(1, 2) for values in inputs)
        return jax.nn.dot_product_attention(*swapped, is_causal=True).swapaxes(1, 2)

    functions = {
        "linear": lambda x, weight, bias: x @ weight.T + bias,
        "attention": attend,
        "gelu": lambda x: jax.nn.gelu(x, approximate=bool(options)),
    }
    function = jax.jit(functions.get(name) or getattr(jax.nn, name))
    expect_verdict(name, lambda *inputs: np.asarray(function(*inputs)), dtype, cause, **options)


@pytest.mark.parametrize(
    ("name", "operator", "attributes", "cause"),
    [
        ("linear", "Gemm", {"transB": 1}, None),
        ("layer_norm", "LayerNormalization", {}, None),
        ("rms_norm", "RMSNormalization", {"epsilon": 2.0**-23}, None),
        ("attention", "Attention", {"is_causal": 1}, None),
        ("softmax", "Softmax", {}, None),
        ("tanh", "Tanh", {}, None),
        ("gelu", "Gelu", {}, None),
        ("sigmoid", "Sigmoid", {}, "function-with-absolute-error"),
    ],
)
def test_onnx_runtime(name, operator, attributes, cause):
    import onnxruntime
    from onnx import TensorProto, helper

    shapes = SHAPES.get(name, [(1, 1)])
    names = [f"input{index}" for index in range(len(shapes))]
    graph = helper.make_graph(
        [helper.make_node(operator, names, ["output"], **attributes)],
        name,
        [helper.make_tensor_value_info(key, TensorProto.FLOAT16, None) for key in names],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT16, None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expect_verdict(
        name, lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0], np.float16, cause
    )


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("rms_norm", None),
        ("tanh", None),
        ("sigmoid", STEPS),
        ("silu", STEPS),
        ("gelu", STEPS),
        ("softmax", "softmax-sum-in-16-bits"),
    ],
)
def test_mlx(name, cause, dtype):
    import mlx.core as mx
    from mlx import nn

    functions = {"rms_norm": lambda x, weight: mx.fast.rms_norm(x, weight, 2.0**-23)}
    function = functions.get(name) or getattr(nn, name)

    def kernel(*inputs):
        arrays = (mx.array(x.astype(np.float32)).astype(getattr(mx, np.dtype(dtype).name)) for x in inputs)
        return np.array(function(*arrays).astype(mx.float32)).astype(dtype)

    expect_verdict(name, kernel, dtype, cause)


@pytest.mark.parametrize("dtype_name", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["linear", "rms_norm", "layer_norm", "softmax", "silu", "gelu", "attention"])
def test_compiled_pytorch(name, dtype_name):
    import torch
    from torch.nn import functional

    functions = {
        "rms_norm": lambda x, weight: functional.rms_norm(x, x.shape[-1:], weight, 2.0**-23),
        "layer_norm": lambda x, weight, bias: functional.layer_norm(x, x.shape[-1:], weight, bias),
        "softmax": lambda x: x.softmax(-1),
        "attention": lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
    }
    function = functions.get(name) or getattr(functional, name)
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: function(*inputs), dynamic=True)
    examples = [
        torch.from_numpy(values).to(getattr(torch, dtype_name))
        for values in make_normal(*SHAPES.get(name, [(16, 1000)]), dtype=np.float32)
    ]
    assert ulpgate.check_kernel(name, compiled, *examples, contiguous=True)
