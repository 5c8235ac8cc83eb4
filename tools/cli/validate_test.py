import json
import os
import pickle
import resource
import struct
import zipfile

import numpy as np
import pytest
from harness import (
    BF16,
    EXPORTS,
    FIXTURES,
    assert_rejected,
    copy_fixture,
    get_only_finding,
    list_findings,
    list_relations,
    load,
    read_raw,
    run,
    save,
    save_checkpoint,
    shard,
    validate,
    write_raw,
)

Q = "model.layers.1.self_attn.q_proj.weight"
UP = "model.layers.0.mlp.up_proj.weight"
SPARE = "model.layers.0.self_attn.ve_gate"
ALPHA = "model.layers.2.self_attn.xsa_alpha"
OUTPUT = "rwkv.blocks.2.attention.output.weight"
KEY = "rwkv.blocks.1.attention.key.weight"


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors[name])})


def all_changed(change, but=()):
    return lambda tensors: tensors.update(
        {name: change(t) for name, t in tensors.items() if not name.endswith(but)}
    )


def fold(tensors, narrow=BF16, keep_scales=False):
    for name in [name for name in tensors if "self_attn" in name and name.endswith("proj.weight")]:
        scale = tensors[name.rsplit(".", 2)[0] + (".o_scale" if "o_proj" in name else ".qkv_scale")]
        tensors[name] = (tensors[name].astype(np.float32) * np.float32(scale.astype(narrow))).astype(BF16)
    if not keep_scales:
        drop_scales(tensors)


def drop_scales(tensors):
    for name in [name for name in tensors if name.endswith("_scale")]:
        del tensors[name]


def divide(tensors):
    for name in tensors:
        if name.endswith(("attention.output.weight", "feed_forward.value.weight")):
            tensors[name] = tensors[name] / np.float16(2 ** (int(name.split(".")[2]) // 2))


@pytest.mark.parametrize(
    ("export", "kinds"),
    [
        ("sharded-bin", set()),
        ("native.pth", set()),
        ("model-f16.gguf", {"scaled"}),
        ("int8", {"quantized"}),
        ("nf4", {"quantized"}),
        ("nf4-nested", {"quantized"}),
    ],
)
def test_valid_exports_pass(export, kinds):
    assert list_findings(EXPORTS / export) == set()
    result = validate(EXPORTS / export, "--against", EXPORTS.parent)
    assert (result["findings"], list_relations(result)) == ([], kinds | {"identical"})
    assert (result["forward"]["against_source"]["largest_logit_error"] == 0) == ("quantized" not in kinds)


@pytest.mark.parametrize(
    ("model", "source"), [("..", "model-f16.gguf"), ("..", "native.pth"), ("model-f16.gguf", "native.pth")]
)
def test_any_format_may_be_the_source(model, source):
    assert list_findings(EXPORTS / model, "--against", EXPORTS / source) == set()


@pytest.mark.parametrize(
    ("weights", "kind"),
    [
        (all_changed(lambda t: t.astype(BF16), but="xsa_alpha"), "cast"),
        (all_changed(lambda t: t.astype(np.float64)), "identical"),
        (fold, "folded"),
    ],
)
def test_valid_conversions_of_limite_keep_every_bit(tmp_path, weights, kind):
    result = validate(copy_fixture("limite-a", tmp_path, weights), "--against", FIXTURES / "limite-a")
    assert (result["findings"], kind in list_relations(result)) == ([], True)
    assert result["forward"]["against_source"]["largest_logit_error"] == 0


def test_ordinary_files_pass(tmp_path):
    directory = copy_fixture(
        "limite-a",
        tmp_path / "模型 a" / "snapshots" / "main",
        torch_dtype=None,
        dtype="bfloat16",
        time_limit=[0, float("inf")],
        unknown=1,
    )
    config = directory / "config.json"
    config.write_bytes(config.read_bytes().replace(b"\n", b"\r\n"))
    index = shard(directory)
    (directory / "../../blobs").mkdir()
    for i, path in enumerate(list(directory.iterdir())):
        path.rename(directory / f"../../blobs/{i}")
        path.symlink_to(f"../../blobs/{i}")
    for path in (directory, config, index, directory / "model-00002-of-00002.safetensors"):
        assert list_findings(path, "--against", FIXTURES / "limite-a") == set()


def with_header(change):
    def damage(directory):
        header, data = read_raw(directory / "model.safetensors")
        write_raw(directory / "model.safetensors", change(header) or header, data)

    return damage


def with_index(change):
    def damage(directory):
        path = shard(directory)
        index = json.loads(path.read_text())
        change(index["weight_map"], directory)
        path.write_text(json.dumps(index))

    return damage


def dangle(directory):
    (directory / "model.safetensors").unlink()
    (directory / "model.safetensors").symlink_to("../blobs/0")


def add_byte_order_mark(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())


def drop_index_metadata(directory):
    path = shard(directory)
    path.write_text(json.dumps({"weight_map": json.loads(path.read_text())["weight_map"]}))


def put_in_both_shards(_weight_map, directory):
    for path in directory.glob("model-*"):
        save(path, load(path) | {Q: np.ones((128, 128), BF16)})


def nan_at_3_5(tensor):
    tensor[3, 5], tensor[9, 0] = np.nan, np.inf
    return tensor


def cut_to_bf16(tensor):
    return (tensor.view(np.uint32) >> 16).astype(np.uint16).view(BF16)


@pytest.mark.parametrize(
    ("damage", "rule", "tensor"),
    [
        (lambda directory: os.truncate(directory / "model.safetensors", 900_000), "truncated", None),
        (lambda directory: os.truncate(directory / "model.safetensors", 100), "truncated", None),
        (lambda directory: os.truncate(directory / "model.safetensors", 2_000_000), "unclaimed-bytes", None),
        (
            with_header(
                lambda h: h[Q].update(data_offsets=[n + 2 for n in h[Q.replace("q_", "o_")]["data_offsets"]])
            ),
            "offsets-overlap",
            Q,
        ),
        (
            with_header(lambda h: h[Q].update(data_offsets=[n + 10**9 for n in h[Q]["data_offsets"]])),
            "offsets-out-of-range",
            Q,
        ),
        (with_header(lambda h: h[Q].update(shape=[128, 127])), "header", Q),
        (with_header(lambda h: json.dumps(h)[:-1] + f', "{Q}": {json.dumps(h[Q])}}}'), "duplicate-name", Q),
        (
            lambda directory: (directory / "model.safetensors").write_text(
                "version https://git-lfs.github.com/spec/v1\nsize 9\n"
            ),
            "lfs-pointer",
            None,
        ),
        (dangle, "dangling-link", None),
        (with_header(lambda h: h.update(__metadata__={"step": 100})), "safetensors-header", "__metadata__"),
        (with_header(lambda h: "\ufeff" + json.dumps(h)), "safetensors-header", None),
        (lambda directory: add_byte_order_mark(directory / "config.json"), "config-unreadable", None),
        (lambda directory: add_byte_order_mark(shard(directory)), "index", None),
        (drop_index_metadata, "index", "metadata"),
        (
            lambda directory: (directory / "model.safetensors").rename(directory / "pytorch_model.bin"),
            "file-misnamed",
            None,
        ),
        (lambda directory: (directory / "config.json").unlink(), "file-missing", None),
        (lambda directory: (directory / "config.json").write_text("[1"), "config-unreadable", None),
        (lambda directory: shard(directory).write_text("{}"), "index", "weight_map"),
        (with_index(lambda names, _: names.pop(Q)), "index-omits", Q),
        (with_index(lambda names, _: names.update(ghost=names[Q])), "index-stale", "ghost"),
        (with_index(lambda names, _: names.update({Q: "../other.safetensors"})), "index-escapes", Q),
        (with_index(lambda names, directory: (directory / names[Q]).unlink()), "file-missing", None),
    ],
)
def test_a_damaged_container_is_one_finding(tmp_path, damage, rule, tensor):
    damage(copy_fixture("limite-a", tmp_path))
    assert list_findings(tmp_path) == {(rule, tensor)}


def test_a_tensor_in_two_shards(tmp_path):
    with_index(put_in_both_shards)(copy_fixture("limite-a", tmp_path))
    assert list_findings(tmp_path) == {("duplicate-name", Q)}


def test_other_commands_read_what_only_a_loader_rejects(tmp_path):
    add_byte_order_mark(copy_fixture("limite-a", tmp_path) / "config.json")
    assert run("stages", tmp_path).status == 0
    assert list_findings(FIXTURES / "limite-a", "--against", tmp_path) == set()


@pytest.mark.parametrize("name", ["model.bf16.safetensors", "tuned.safetensors"])
def test_the_weights_that_transformers_would_load_are_read(tmp_path, name):
    fields = {"transformers_weights": name} if name.startswith("tuned") else {}
    copy_fixture("limite-a", tmp_path, changed(Q, nan_at_3_5), **fields)
    (tmp_path / "model.safetensors").rename(tmp_path / name)
    if fields:
        save(tmp_path / "model.safetensors", load(FIXTURES / "limite-a/model.safetensors"))
    (tmp_path / "other.onnx").touch()
    assert list_findings(tmp_path) == {("non-finite", Q)}
    assert "other.onnx" in str(validate(tmp_path)["unchecked"])


@pytest.mark.parametrize(
    ("name", "contents", "kind"),
    [
        ("model.onnx", b"\x08\x0a\x12\x07pytorch" * 9, "an ONNX model"),
        ("model.gguf", b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "a big-endian GGUF file"),
        ("tf_model.h5", b"\x89HDF\r\n\x1a\n" + bytes(99), "an HDF5 file"),
    ],
)
def test_another_format_is_named(tmp_path, name, contents, kind):
    (tmp_path / name).write_bytes(contents)
    assert validate(tmp_path / name)["verdict"] == "inconclusive"
    assert kind in get_only_finding(tmp_path / name)["message"]
    assert_rejected(run("stages", tmp_path / name), kind)


@pytest.mark.parametrize(
    ("fixture", "config", "rule", "field", "verdict"),
    [
        (
            "limite-a",
            {"lm_head_compute_dtype": "float32"},
            "head-compute-dtype",
            "lm_head_compute_dtype",
            "fail",
        ),
        ("limite-a", {"final_softcap": 30}, "final-softcap", "final_softcap", "fail"),
        (
            "limite-a",
            {"softcap_logits": {"kind": "tanh", "a": 23, "b": 5, "c": 7.5}},
            "softcap-kind",
            "softcap_logits.kind",
            "fail",
        ),
        ("limite-a", {"lm_head_precision_mode": "fast"}, "head-mode", "lm_head_precision_mode", "fail"),
        ("limite-a", {"xsa": None}, "config-missing", "xsa", "fail"),
        ("limite-a", {"pos_mode": "alibi"}, "config-value", "pos_mode", "fail"),
        (
            "limite-a",
            {"attn_implementation": "org/Flash-Attn3", "cache_implementation": "static"},
            "flash-attention-static-cache",
            "cache_implementation",
            "fail",
        ),
        (
            "limite-a",
            {"softcap_logits": {"kind": "sigmoid", "a": 30, "b": 5, "c": 7.5}},
            "softcap-not-published",
            "softcap_logits",
            "pass",
        ),
        (
            "limite-a",
            {"lm_head_precision_mode": "fp32_accumulate"},
            "head-mode-not-published",
            "lm_head_precision_mode",
            "pass",
        ),
        ("limite-a", {"torch_dtype": "float16"}, "fp16-limite", "torch_dtype", "pass"),
        ("rwkv6-a", {"architectures": ["RWKV6ForCausalLM"]}, "config-unsupported", "architectures", "pass"),
        ("rwkv6-a", {"layer_norm_epsilon": float("nan")}, "config-value", "layer_norm_epsilon", "fail"),
        ("rwkv6-a", {"intermediate_size": 96}, "tensor-shape", "intermediate_size", "fail"),
        ("rwkv6-a", {"torch_dtype": "fp16"}, "config-value", "torch_dtype", "fail"),
        ("rwkv6-a", {"dtype": "bfloat16"}, "dtype-conflict", "dtype", "pass"),
        (
            "rwkv6-a",
            {"transformers_weights": "../model.safetensors"},
            "config-value",
            "transformers_weights",
            "fail",
        ),
        ("rwkv6-a", {"rescale_every": 0}, "fp16-without-rescaling", "rescale_every", "pass"),
    ],
)
def test_config_rules(tmp_path, fixture, config, rule, field, verdict):
    result = validate(copy_fixture(fixture, tmp_path, **config))
    assert ([(f["rule"], f["tensor"]) for f in result["findings"]], result["verdict"]) == (
        [(rule, field)],
        verdict,
    )


def test_a_static_cache_may_come_from_the_generation_config(tmp_path):
    (copy_fixture("limite-a", tmp_path, _attn_implementation="sdpa") / "generation_config.json").write_text(
        '{"cache_implementation": "static"}'
    )
    assert list_findings(tmp_path) == set()
    assert list_findings(copy_fixture("limite-a", tmp_path, _attn_implementation="flash_attention_2")) == {
        ("flash-attention-static-cache", "cache_implementation")
    }


@pytest.mark.parametrize(
    ("fixture", "weights", "rule", "tensor"),
    [
        ("limite-a", lambda t: t.pop(Q), "tensor-missing", Q),
        ("limite-a", lambda t: t.update(extra=t[Q]), "tensor-unexpected", "extra"),
        ("limite-a", changed(Q, lambda t: t[:64]), "tensor-shape", Q),
        ("limite-a", changed(UP, lambda t: t.T), "tensor-transposed", UP),
        (
            "rwkv6-a",
            changed("rwkv.blocks.0.feed_forward.key.weight", lambda t: t.T),
            "tensor-transposed",
            "rwkv.blocks.0.feed_forward.key.weight",
        ),
        ("limite-a", changed(Q, lambda t: t.astype(np.int8)), "tensor-dtype", Q),
        ("limite-a", changed(Q, nan_at_3_5), "non-finite", Q),
        ("limite-a", changed(Q, np.zeros_like), "all-zero", Q),
        ("limite-a", lambda t: t.update(spare=0 * t[Q]), "tensor-unexpected", "spare"),
        (
            "limite-a",
            lambda t: t.update({SPARE: 0 * t[SPARE.replace(".0.", ".1.")]}),
            "all-zero-unused",
            SPARE,
        ),
        (
            "limite-a",
            lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"][::-1]}),
            "tied-head-differs",
            "lm_head.weight",
        ),
        ("limite-a", changed(ALPHA, lambda t: t.astype(BF16)), "downcast", ALPHA),
        ("rwkv6-a", changed(KEY, lambda t: t.astype(np.float32) * 1e6), "overflows-dtype", KEY),
        ("rwkv6-a", changed(OUTPUT, lambda t: t / np.float16(256)), "subnormal", OUTPUT),
    ],
)
def test_tensor_rules(tmp_path, fixture, weights, rule, tensor):
    assert list_findings(copy_fixture(fixture, tmp_path, weights), "--skip-forward") == {(rule, tensor)}


def test_divided_weights_fail_where_the_evidence_is_clear(tmp_path):
    assert list_findings(copy_fixture("rwkv6-exports", tmp_path, divide), "--skip-forward") == {
        ("divided-twice", OUTPUT),
        ("subnormal", "rwkv.blocks.4.feed_forward.value.weight"),  # 10.8% of it, once divided again
    }


def test_strict_fails_on_a_suspicion(tmp_path):
    def divide_unevenly(tensors):
        divide(tensors)
        tensors[OUTPUT] = tensors[OUTPUT] * np.float16(1.5)

    copy_fixture("rwkv6-exports", tmp_path, divide_unevenly)
    assert ("divided-twice-suspected", OUTPUT) in list_findings(tmp_path)
    assert [validate(tmp_path, *more)["verdict"] for more in ([], ["--strict"])] == ["pass", "fail"]


def test_too_many_halvings_are_rejected_without_a_forward_pass(tmp_path):
    copy_fixture("rwkv6-a", tmp_path, num_hidden_layers=200, rescale_every=1)
    assert ("config-value", "rescale_every") in list_findings(tmp_path, "--skip-forward")


def test_a_float32_config_is_not_run_in_fp16(tmp_path):
    copy_fixture("rwkv6-overflow", tmp_path, torch_dtype="float32", rescale_every=0)
    assert list_findings(tmp_path) == set()
    assert "forward-overflow" in str(list_findings(tmp_path, "--dtype", "fp16"))


def test_a_weight_that_is_not_finite_is_not_also_an_overflow(tmp_path):
    copy_fixture("rwkv6-a", tmp_path, changed(KEY, nan_at_3_5))
    assert list_findings(tmp_path, "--against", FIXTURES / "rwkv6-a") == {("non-finite", KEY)}


def test_finite_weights_may_overflow_bf16(tmp_path):
    copy_fixture(
        "rwkv6-a", tmp_path, changed(KEY, lambda t: t.astype(np.float32) * 1e38), torch_dtype="float32"
    )
    assert get_only_finding(tmp_path)["rule"] == "forward-non-finite"


def test_another_dtype_is_not_reported_to_have_the_same_logits(tmp_path):
    result = validate(
        copy_fixture("rwkv6-a", tmp_path, torch_dtype="bfloat16"), "--against", FIXTURES / "rwkv6-a"
    )
    assert "dtype-changed" in {finding["rule"] for finding in result["findings"]}
    assert result["forward"]["against_source"]["largest_logit_error"] > 0


@pytest.mark.parametrize(
    ("fixture", "weights", "config", "rule", "tensor"),
    [
        ("limite-a", changed(Q, lambda t: t[::-1]), {}, "source-differs", Q),
        ("limite-a", changed("model.mudd.dense1", cut_to_bf16), {}, "source-truncated", "model.mudd.dense1"),
        ("limite-a", changed(Q, lambda t: t * BF16(4)), {}, "source-scaled", Q),
        (
            "limite-a",
            changed("model.mudd.dense1", lambda t: t.astype(np.float16)),
            {},
            "cast-loses-bits",
            "model.mudd.dense1",
        ),
        ("limite-a", drop_scales, {}, "fold-mismatch", Q),
        ("limite-a", lambda t: fold(t, keep_scales=True), {}, "fold-mismatch", Q),
        ("limite-a", lambda t: fold(t, narrow=np.float32), {}, "source-differs", Q),
        ("limite-a", None, {"sliding_window": 7}, "config-changed", "sliding_window"),
        ("limite-a", None, {"model_type": "llama"}, "architecture-changed", "model_type"),
        ("rwkv6-a", None, {"rescale_every": 3}, "rescale-every-changed", "rescale_every"),
        ("rwkv6-a", divide, {}, "saved-after-inference", OUTPUT),
        ("rwkv6-a", changed(KEY, lambda t: t.astype(BF16)), {}, "downcast", KEY),
    ],
)
def test_rules_against_the_source(tmp_path, fixture, weights, config, rule, tensor):
    assert (rule, tensor) in list_findings(
        copy_fixture(fixture, tmp_path, weights, **config), "--against", FIXTURES / fixture
    )


def swap_q_and_o(tensors):
    other = Q.replace("q_proj", "o_proj")
    tensors[Q], tensors[other] = tensors[other], tensors[Q]


@pytest.mark.parametrize(
    ("weights", "tensor", "words"),
    [
        (changed(Q, lambda t: t.T), Q, "in another order: it is transposed"),
        (changed(Q, lambda t: t[:, ::-1]), Q, "in another order"),
        (changed(Q, lambda t: (t.astype(np.float32) * 1.03).astype(BF16)), Q, "times 1.03"),
        (changed(Q, lambda t: (t.astype(np.float32) - 0.5).astype(BF16)), Q, "minus 0.5"),
        (
            changed(Q, lambda t: t * (np.arange(128) < 120)[:, None].astype(BF16)),
            Q,
            "1024 of 16384 values are zero, unlike the source's, in rows 120-127",
        ),
        (changed(Q, lambda t: t[::-1].astype(np.float32)), Q, "row 0 is the source's row 127"),
        (changed(Q, lambda t: t[[0, *range(len(t) - 1)]]), Q, "values differ"),
        (swap_q_and_o, Q, "the values of the source's model.layers.1.self_attn.o_proj.weight"),
        (lambda t: t.update({"module." + Q: t.pop(Q)}), "module." + Q, 'without the prefix "module."'),
    ],
)
def test_the_relation_that_explains_a_difference_is_named(tmp_path, weights, tensor, words):
    finding = get_only_finding(
        copy_fixture("limite-a", tmp_path, weights), "--against", FIXTURES / "limite-a"
    )
    assert finding["tensor"] == tensor
    assert words in finding["message"]


def test_every_problem_is_reported_in_one_run(tmp_path):
    def weights(tensors):
        nan_at_3_5(tensors[Q])
        del tensors[UP]

    result = validate(copy_fixture("limite-a", tmp_path, weights, final_softcap=1, qk_norm=None))
    assert [f["rule"] for f in result["findings"]] == [
        "final-softcap",
        "config-missing",
        "tensor-missing",
        "non-finite",
    ]
    assert "1 NaN and 1 infinite values; the first is at [3, 5]" in result["findings"][-1]["message"]


def test_the_forward_pass_finds_an_overflow():
    found = validate(FIXTURES / "rwkv6-overflow", "--rescale-every", 0)["findings"][-1]
    assert (found["rule"], "rescale_every must be" in found["message"]) == ("forward-overflow", True)


@pytest.mark.parametrize(
    ("export", "weights", "rule"),
    [
        # Inference divides the scales. Halving the codes, which rounds them down, is another quantization.
        ("int8", changed(OUTPUT.replace("weight", "SCB"), lambda t: t / 2), "saved-after-inference"),
        ("int8", changed(OUTPUT, lambda t: t // 2), "source-differs"),
        ("int8", changed(OUTPUT, lambda t: np.roll(t, 1)), "source-differs"),
        ("nf4", changed(OUTPUT, lambda t: t << 4 | t >> 4), "source-differs"),
        ("nf4-nested", changed(OUTPUT + ".absmax", lambda t: t[::-1]), "source-differs"),
        ("nf4", lambda t: t.pop(OUTPUT + ".absmax"), "quantization-state"),
        ("nf4", lambda t: t.pop(OUTPUT + ".quant_state.bitsandbytes__nf4"), "quantization-state"),
        ("nf4", changed(OUTPUT + ".quant_map", lambda t: t[::-1]), "quantization-state"),
    ],
)
def test_a_quantization_must_be_of_the_source(tmp_path, export, weights, rule):
    found = list_findings(
        copy_fixture(f"rwkv6-exports/exports/{export}", tmp_path, weights), "--against", EXPORTS.parent
    )
    assert found == {(rule, OUTPUT)}


@pytest.mark.parametrize(
    ("export", "settings"),
    [
        ("nf4", None),
        ("nf4", {"load_in_8bit": True}),
        ("int8", {"quant_method": "gptq"}),
        ("..", {"load_in_4bit": True}),
    ],
)
def test_the_config_must_describe_the_quantization(tmp_path, export, settings):
    copy_fixture(EXPORTS / export, tmp_path, quantization_config=settings)
    assert list_findings(tmp_path) == {("quantization-config", "quantization_config")}


def test_what_cannot_be_decoded_is_named_as_unchecked(tmp_path):
    def quantize(tensors):
        scales = np.ones((128, 2), BF16)
        tensors |= {
            Q: np.ones((128, 16), np.uint32),
            Q.replace("weight", "scales"): scales,
            Q.replace("weight", "biases"): scales,
        }

    result = validate(copy_fixture("limite-a", tmp_path, quantize), "--against", FIXTURES / "limite-a")
    assert (result["verdict"], [(f["rule"], f["tensor"]) for f in result["findings"]]) == (
        "pass",
        [("tensor-undecodable", Q)],
    )
    assert "the values of 1 tensor in MLX quantization" in result["unchecked"]


def test_another_architecture_gets_the_general_checks(tmp_path):
    def model(name, tensors):
        return save_checkpoint(tmp_path / name, {"model_type": "gpt2"}, tensors)

    w = np.random.default_rng(0).standard_normal((8, 8), np.float32)
    source = model("source", {"a": w, "b": w})
    result = validate(model("cast", {"a": w.astype(BF16), "b": w.astype(np.float16)}), "--against", source)
    assert (
        result["findings"],
        list_relations(result),
        "does not know this model_type" in result["unchecked"][0],
    ) == (
        [],
        {"cast"},
        True,
    )
    expected = {("source-tensor-missing", "b"), ("source-tensor-absent", "c")}
    assert list_findings(model("other", {"a": w, "c": 0 * w}), "--against", source) == expected
    assert list_findings(tmp_path / "other") == {("all-zero-suspected", "c")}
    assert list_findings(tmp_path / "other", "--against", tmp_path / "other") == set()


@pytest.mark.parametrize("length", [100, 3000, 11_000, 500_000])
@pytest.mark.parametrize("export", ["native.pth", "model-f16.gguf"])
def test_a_truncated_export(tmp_path, export, length):
    (tmp_path / export).write_bytes((EXPORTS / export).read_bytes()[:length])
    assert list_findings(tmp_path / export, "--against", EXPORTS.parent) == {("truncated", None)}


def archive(path, data):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("m/data.pkl", data)
    return path


def test_a_pickle_is_never_executed(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert list_findings(archive(tmp_path / "m.pth", pickle.dumps({"w": Payload()}, 2))) == {
        ("pickle-forbidden", None)
    }
    assert not (tmp_path / "ran").exists()
    assert ("converted-by-chatrwkv", "_strategy") in list_findings(
        archive(tmp_path / "m.pth", pickle.dumps({"_strategy": "cpu"}, 2))
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_bytes(struct.pack("<Q", 2**62) + b"{}"),
        lambda path: write_raw(path, "[" * 10**6),
        lambda path: write_raw(path, '{"a": [' + "{}," * 30_000_000 + "{}]}"),
        lambda path: write_raw(
            path, {"a": {"dtype": "F32", "shape": [2**40, 2**40], "data_offsets": [0, 0]}}
        ),
        lambda path: path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0)),
        lambda path: path.write_bytes(
            b"GGUF"
            + struct.pack("<IQQQ", 3, 0, 1, 1)
            + b"k"
            + struct.pack("<I", 9)
            + struct.pack("<IQ", 9, 1) * 10**5
        ),
        lambda path: archive(path, b"\x80\x02" + b"]" * 50_000_000),
    ],
)
def test_oversized_header_is_rejected_in_bounded_memory_and_time(tmp_path, write):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (1, 2))

    write(tmp_path / "weights")
    assert {rule for rule, _ in list_findings(tmp_path / "weights", preexec_fn=limit)} == {"header"}


def test_missing_input_is_an_error(tmp_path):
    assert_rejected(run("validate", tmp_path / "absent"), "no such file")
    assert_rejected(run("validate", FIXTURES / "limite-a", "--against", tmp_path), "config.json")
