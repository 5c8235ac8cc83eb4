import json
import multiprocessing
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import ulpgate
from harness import BF16, EXPORTS, FIXTURES, ROOT, load

LIMITE = FIXTURES / "limite-a"
RWKV = FIXTURES / "rwkv6-a"


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape, actual.tobytes()) == (
        expected.dtype,
        expected.shape,
        expected.tobytes(),
    )


def test_operators_give_limites_stages():
    stages, weights = load(LIMITE / "contract.safetensors"), load(LIMITE / "model.safetensors")
    layer = {name.removeprefix("layers.0."): value for name, value in stages.items()}
    assert_same(ulpgate.rms_norm(layer["mid"]), layer["mlp.norm"])
    assert_same(
        ulpgate.linear(layer["mlp.norm"], weights["model.layers.0.mlp.up_proj.weight"]), layer["mlp.up"]
    )
    assert_same(
        ulpgate.rope(layer["attn.q_norm"], stages["rope.cos"], stages["rope.sin"]), layer["attn.q_rope"]
    )
    assert_same(ulpgate.softcap(stages["head.raw"]), stages["logits"])
    assert_same(ulpgate.gelu(stages["layers.2.mudd.hidden"]), stages["layers.2.mudd.act"])
    assert_same(ulpgate.softmax(layer["attn.scores"][8, :, :9]), layer["attn.probs"][8, :, :9])
    q, k, v, y = (layer[f"attn.{name}"].swapaxes(0, 1)[None] for name in ("q_rope", "k_rope", "v", "context"))
    assert_same(ulpgate.attention(q, k, v, scale=0.1, window=8), y)
    assert_same(ulpgate.attention(q[:, :, -1:], k, v, scale=0.1, window=8), y[:, :, -1:])
    assert ulpgate.assert_conforms(
        "attention", y[:, :, -3:], q[:, :, -3:], k, v, scale=0.1, window=8, require="exact"
    )


def test_operators_give_rwkv6s_stages():
    layer = {
        name.removeprefix("layers.0."): value for name, value in load(RWKV / "contract.safetensors").items()
    }
    w = {
        name.removeprefix("rwkv.blocks.0."): value for name, value in load(RWKV / "model.safetensors").items()
    }
    assert_same(ulpgate.layer_norm(layer["embed_norm"], w["ln1.weight"], w["ln1.bias"]), layer["att.ln"])
    assert_same(
        ulpgate.wkv6(
            *(layer[f"att.{name}"] for name in ("receptance", "key", "value", "decay")),
            w["attention.time_faaaa"],
        ),
        layer["att.wkv"],
    )
    assert_same(
        ulpgate.group_norm(
            layer["att.wkv"], w["attention.ln_x.weight"], w["attention.ln_x.bias"], groups=2, eps=64e-5
        ),
        layer["att.norm"],
    )
    assert_same(ulpgate.relu2(layer["ffn.key"]), layer["ffn.act"])


def test_a_bias_is_part_of_the_exact_sum():
    x, weight, bias = (np.array(values, np.float16) for values in ([[1, 2**-11]], [[1, 1]], [2**-24]))
    assert (ulpgate.linear(x, weight)[0, 0], ulpgate.linear(x, weight, bias)[0, 0]) == (1, 1 + 2**-10)


def test_assert_conforms_takes_bf16_held_in_fp32():
    stages = load(LIMITE / "contract.safetensors")
    x, y = stages["embed"].astype(np.float32), stages["embed_norm"].astype(np.float32)
    assert ulpgate.assert_conforms("rms_norm", y, x, dtype="bf16")["stages"][0]["verdict"] == "exact"
    with pytest.raises(AssertionError, match="2\\^1 times"):
        ulpgate.assert_conforms("rms_norm", 2 * y, x, dtype="bf16")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ulpgate.assert_conforms("liner", x, x), "did you mean linear"),
        (lambda x: ulpgate.assert_conforms("silu", x.T, x), r"the output has shape \[3, 2\]"),
        (lambda x: ulpgate.assert_conforms("rms_norm", x, x, epsilon=1), "has no option epsilon"),
        (lambda x: ulpgate.assert_conforms("silu", x[:0], x[:0]), "empty"),
        (lambda x: ulpgate.assert_conforms("silu", x, x + np.float32(1e-3), dtype="bf16"), "not bfloat16"),
        (lambda x: ulpgate.linear(x, x.T), "weight is 3 x 2, but must be 3 x 3"),
        (lambda x: ulpgate.silu(x.astype(np.float64)), "must be bf16, fp16 or fp32"),
        (lambda x: ulpgate.silu(x.astype(np.int32)), "expected floating-point"),
        (lambda x: ulpgate.Model(LIMITE).trace([[1], [2]]), "one sequence"),
    ],
)
def test_misuse_is_an_error_and_never_a_pass(call, message):
    with pytest.raises(ulpgate.Error, match=message):
        call(np.ones((2, 3), np.float16))


@pytest.mark.parametrize(
    "name", ["linear", "rms_norm", "layer_norm", "softmax", "attention", "rope", "silu", "softcap", "wkv6"]
)
def test_check_kernel_uses_the_operators_signature(name):
    result = ulpgate.check_kernel(name, getattr(ulpgate, name), dtype=BF16, require="exact")
    assert (result["repeatable"], result["batch_invariant"]) == (True, True)


def test_a_cause_holds_at_every_width(tmp_path):
    with pytest.raises(ulpgate.ConformanceError, match="dropped-last-term"):
        ulpgate.check_kernel(
            "linear",
            lambda x, w: ulpgate.linear(x * (np.arange(x.shape[1]) < x.shape[1] - 1), w),
            dtype=np.float16,
            save_to=tmp_path,
        )


def test_a_model_gives_its_trace_whole_or_decoding():
    expected = load(LIMITE / "contract.safetensors")
    model = ulpgate.Model(LIMITE)
    for name, value in model.trace(expected["input_ids"]).items():
        assert_same(value, expected[name])
    chunks = []
    model.stream(
        expected["input_ids"], lambda _name, first, rows: chunks.append((first, rows)), "logits", prompt=21
    )
    assert [first for first, _ in chunks] == [0, 21, 22, 23]
    assert_same(np.concatenate([rows for _, rows in chunks]), expected["logits"])


def test_a_callback_may_run_its_own_model():
    model, seen = ulpgate.Model(FIXTURES / "limite-a"), []
    model.stream(
        [1, 2], lambda _, __, rows: seen.extend([rows, *model.trace([1, 2], "logits").values()]), "logits"
    )
    assert seen[0].tobytes() == seen[1].tobytes()


def test_a_forked_child_can_compute():
    x = np.ones((512, 512), np.float16)
    ulpgate.linear(x, x)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (pool.apply_async(ulpgate.linear, (x, x)).get(60) == 512).all()


def test_the_recorder_joins_decoding_steps(tmp_path):
    stages = load(LIMITE / "contract.safetensors")
    with ulpgate.Recorder(tmp_path / "t", stages["input_ids"]) as record:
        for rows in (slice(0, 22), slice(22, 23), slice(23, 24)):
            record("embed", stages["embed"][None, rows])
            record("embed_norm", stages["embed_norm"][rows])
    assert [stage["verdict"] for stage in ulpgate.check(tmp_path / "t", LIMITE)["stages"][:2]] == [
        "exact"
    ] * 2


def test_check_validate_and_drift(tmp_path):
    dump = load(RWKV / "contract-bf16.safetensors")
    assert ulpgate.check(dump, RWKV, dtype="bf16", require="exact")
    assert ulpgate.check(dump, RWKV, dtype="bf16", rescale_every=0)["first_wrong_stage"] == "layers.1.out"
    assert ulpgate.validate(EXPORTS / "native.pth", against=EXPORTS.parent).passed
    for tokens in ([3, 1, 4], {"input_ids": np.array([[3, 1, 4]])}, SimpleNamespace(ids=[3, 1, 4])):
        ulpgate.drift(LIMITE, tokens).save(tmp_path / "drift.json")
        assert json.loads((tmp_path / "drift.json").read_text())["tokens"] == 3


def test_the_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples" / "one_kernel.py"), run_name="__main__")
    assert "(16-bit-split-k)" in capsys.readouterr().out
