"""`--path cuda` and CUDA tensors, on the emulator."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import ulpgate
from harness import FIXTURES, ROOT, assert_rejected, run
from ulpgate import _core

EMULATED = os.environ | {"LD_LIBRARY_PATH": str(ROOT / "build" / "cuda_emulator")}
MODEL = FIXTURES / "limite-relu2"
TRACE = ("trace", MODEL, "--tokens", MODEL / "tokens.json", "-o")


def test_gate_passes_on_hard_inputs_and_golden_digests():
    filters = ["operator/*/bf16/ties", "operator/*/fp16/non-finite", "operator/loss", "golden/*-small"]
    result = run(
        "gate", "--path", "cuda", "--json", "-", *(f"--filter={name}" for name in filters), env=EMULATED
    ).json
    assert (result["verdict"], result["cpu_paths"]) == ("pass", ["cuda"])
    assert result["device"]["name"] == "the host emulator"
    assert result["device"]["cpu_results"] > 0


def test_trace_has_the_same_bytes(tmp_path):
    assert run(*TRACE, tmp_path / "cpu").status == 0
    assert run(*TRACE, tmp_path / "cuda", "--path", "cuda", "--chunk", 3, env=EMULATED).status == 0
    assert (tmp_path / "cpu").read_bytes() == (tmp_path / "cuda").read_bytes()


@pytest.mark.parametrize(
    "command",
    [
        ("check", MODEL / "pytorch-eager.safetensors", "--model", MODEL),
        ("drift", MODEL, "--length", 8),
        ("drift", MODEL, "--against", MODEL, "--length", 8),
    ],
    ids=["check", "drift", "exports"],
)
def test_results_differ_only_in_their_provenance(command):
    on_cpu = run(*command, "--json", "-").json
    on_cuda = run(*command, "--json", "-", "--path", "cuda", env=EMULATED).json
    assert {key for key in on_cpu if on_cpu[key] != on_cuda[key]} == {"command", "cpu_paths", "device"}
    # It would not run out of memory unless it used the device.
    full = run(*command, "--path", "cuda", env=EMULATED | {"ULPGATE_EMULATED_MEMORY": "100"})
    assert_rejected(full, "cuda: the host emulator is out of memory", "are needed")


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="this machine has a CUDA driver")
def test_without_a_driver_nothing_falls_back(tmp_path):
    for command in (["gate"], [*TRACE, tmp_path / "trace"]):
        assert_rejected(run(*command, "--path", "cuda"), "libcuda.so.1", "needs an NVIDIA GPU")
    assert list(tmp_path.iterdir()) == []


def check_operators():
    from emulated_array import Array, driver

    def generate(*shape, select=lambda x: x):
        return np.random.default_rng(shape).standard_normal(shape).astype(np.float16), select

    def check(function, *inputs, **options):
        expected = function(*(select(x) for x, select in inputs), **options)
        arrays = [Array(*item) for item in inputs]
        assert function(*arrays, **options).tobytes() == expected.tobytes(), function
        assert {array.stream for array in arrays} == {1}

    def swap_axes(x):
        return x.swapaxes(1, 2)

    weight = generate(13, 81, select=lambda x: x[::-1, 1::2])
    check(ulpgate.linear, generate(2, 40, 14, select=swap_axes), weight, generate(13))
    check(ulpgate.linear, generate(2, 3, 8), generate(4, 1, 5, 8), out_dtype="fp32")
    check(ulpgate.group_norm, generate(2, 6, 5), generate(6), groups=3)
    sine = generate(6, 8, select=lambda x: x[1:])
    check(ulpgate.rope, generate(5, 2, 8), generate(5, 8), sine, interleaved=False)
    q, kv = generate(2, 4, 5, 8), generate(2, 7, 2, 8, select=swap_axes)
    check(ulpgate.attention, q, kv, kv, window=3)
    check(ulpgate.attention, q, kv, kv, (generate(7, 5)[0] > -1, np.transpose), causal=False)
    check(ulpgate.wkv6, *[generate(3, 2, 4)] * 4, generate(2, 4), generate(2, 4, 4))
    check(ulpgate.silu, generate(1))

    x, _ = generate(3, 8)
    assert ulpgate.rms_norm(Array(x), x[0]).tobytes() == ulpgate.rms_norm(x, x[0]).tobytes()
    with pytest.raises(ulpgate.Error, match="DLPack type 0 of 64 bits"):
        ulpgate.silu(Array(np.arange(3)))
    array = Array(x)
    _core.run_on_device(_core.Gpu(0, 0x50), "silu", [array.__dlpack__()], _core.Options())
    assert driver.get_last_stream() == 0x50


def check_model():
    expected, actual = (ulpgate.Model(MODEL, device=name).trace([1, 2, 3]) for name in ("cpu", "cuda:0"))
    assert [x.tobytes() for x in expected.values()] == [x.tobytes() for x in actual.values()]
    assert ulpgate.drift(MODEL, [1, 2, 3], device="cuda")["cpu_paths"] == ["cuda"]
    for name, message in (("gpu", 'expected "cpu", "cuda" or "cuda:N"'), ("cuda:1", "opening GPU 1 failed")):
        with pytest.raises(ulpgate.Error, match=message):
            ulpgate.Model(MODEL, device=name)


@pytest.mark.parametrize("check", [check_operators, check_model])
def test_python(check):
    """In a process of its own, where PyTorch has not loaded NVIDIA's libraries."""
    command = [sys.executable, "-c", f"import cuda_emulator_test; cuda_emulator_test.{check.__name__}()"]
    environment = EMULATED | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
