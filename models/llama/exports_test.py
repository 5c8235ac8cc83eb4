"""`validate` on GGUF files of this family, and on configs and tokenizers that contradict its tensors."""

import json
import struct

import gguf
import numpy as np
import pytest
from decoder_exports import (
    TOKENS,
    UNLOADABLE,
    Type,
    change_tensor,
    convert_decoder,
    interleave_rows,
    list_tokens,
    make_decoder,
    remove_key,
    remove_tensors,
    set_key,
)
from harness import copy_fixture, get_only_finding, list_findings, list_relations, load, run, save, validate

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
K = "blk.1.attn_k.weight"
Q = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_decoder(tmp_path_factory.mktemp("source"), rope_scaling=LLAMA3)


def write_changed(source, tmp_path, change, kind=Type.F32):
    file = convert_decoder(source)
    change(file)
    return (file if kind == Type.F32 else file.quantize(kind)).write(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("mistral", {"sliding_window": 100}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("gemma2", {}),
    ],
)
def test_a_converted_model_has_the_logits_of_its_source(tmp_path, model_type, fields):
    source = make_decoder(tmp_path / "source", model_type, **fields)
    result = validate(convert_decoder(source).write(tmp_path / "model.gguf"), "--against", source)
    assert (result["verdict"], result["findings"]) == ("pass", [])
    assert result["forward"]["against_source"]["largest_logit_error"] == 0
    assert list_findings(source, "--against", tmp_path / "model.gguf") == set()


@pytest.mark.parametrize("kind", [Type.F16, Type.BF16, Type.Q8_0, Type.Q5_1, Type.Q4_0, Type.MXFP4])
def test_each_type_passes_and_can_be_run(source, tmp_path, kind):
    path = convert_decoder(source).quantize(kind).write(tmp_path / "model.gguf")
    result = validate(path, "--against", source)
    assert (result["verdict"], result["findings"]) == ("pass", [])
    assert result["values_scanned"] >= sum(
        tensor.size for tensor in load(source / "model.safetensors").values()
    )
    assert 0 <= result["forward"]["against_source"]["mean_kl"] < 0.1


@pytest.mark.parametrize("name", UNLOADABLE)
def test_what_llama_cpp_rejects_is_one_finding(source, tmp_path, name):
    change, rule, subject = UNLOADABLE[name]
    assert list_findings(write_changed(source, tmp_path, change)) == {(rule, subject)}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (set_key(".attention.layer_norm_rms_epsilon", 1e-6), "rms_norm_eps"),
        (remove_tensors("rope_freqs"), "rope_scaling.factor"),
        (set_key(".block_count", 1), "num_hidden_layers"),
        (set_key(".feed_forward_length", 768), "intermediate_size"),
        (remove_key(".attention.head_count_kv"), "num_key_value_heads"),
        (remove_key(".rope.freq_base"), "rope_theta"),
        (remove_tensors("output.weight"), "lm_head.weight"),
        (set_key(TOKENS, [*list_tokens()[1::-1], *list_tokens()[2:]]), "tokens"),
        (set_key("tokenizer.ggml.merges", ["a !"]), "merges"),
        (set_key("tokenizer.ggml.eos_token_id", 320), "tokenizer.ggml.eos_token_id"),
        (set_key("tokenizer.ggml.eos_token_id", 5), "tokenizer.ggml.eos_token_id"),
    ],
)
def test_changed_metadata_is_one_finding(source, tmp_path, change, field):
    finding = get_only_finding(write_changed(source, tmp_path, change), "--against", source)
    assert (finding["severity"], finding["tensor"]) == ("error", field)


@pytest.mark.parametrize(
    ("model_type", "fields"), [("llama", {"hidden_act": "gelu"}), ("gemma2", {"query_pre_attn_scalar": 32})]
)
def test_what_llama_cpp_fixes_must_be_the_sources(tmp_path, model_type, fields):
    source = make_decoder(tmp_path / "source", model_type, **fields)
    path = convert_decoder(source).write(tmp_path / "model.gguf")
    assert list_findings(path, "--against", source) == {("config-changed", *fields)}


def swap_gate_and_up(file):
    gate, up = "blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"
    file.tensors[gate], file.tensors[up] = file.tensors[up], file.tensors[gate]


def zero_one_block(tensor):
    tensor[7, 32:64] = 0
    return tensor


@pytest.mark.parametrize("kind", [Type.F32, Type.Q8_0, Type.Q4_0])
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (change_tensor("output.weight", np.zeros_like), "output.weight: is all zeros"),
        (change_tensor("blk.0.attn_output.weight", np.transpose), "it is transposed"),
        (change_tensor(K, lambda t: interleave_rows(t, 4)), "in another order"),
        (change_tensor(Q, lambda t: t * 1.25), "times 1.25"),
        (change_tensor(Q, lambda t: t + 0.25), "plus 0.25"),
        (change_tensor("blk.0.ffn_up.weight", zero_one_block), "in row 7"),
        (swap_gate_and_up, "the two are swapped"),
    ],
)
def test_damaged_weights_are_one_finding_with_the_cause(source, tmp_path, kind, change, words):
    finding = get_only_finding(write_changed(source, tmp_path, change, kind), "--against", source)
    assert words in finding["message"]


def test_gemmas_gains_must_have_their_offset(tmp_path):
    source = make_decoder(tmp_path / "source", "gemma2")
    path = write_changed(source, tmp_path, change_tensor("output_norm.weight", lambda t: t - 1))
    assert "minus 1" in get_only_finding(path, "--against", source)["message"]


def test_a_split_model_needs_every_part(source, tmp_path):
    convert_decoder(source).write(tmp_path / "model.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    for path in (tmp_path, first, third):
        assert list_findings(path, "--against", source) == set()
    contents = second.read_bytes()
    second.write_bytes(third.read_bytes())
    assert ("gguf-split", "split.no") in list_findings(first)
    second.unlink()
    assert list_findings(first, "--against", source) == {("file-missing", None)}
    second.write_bytes(contents)
    assert list_findings(first.rename(tmp_path / "renamed.gguf")) == {("gguf-split", "split.count")}


@pytest.mark.parametrize(
    ("code", "block_size", "block_bytes"), [(40, 64, 36), (41, 128, 18), (42, 64, 18), (16, 256, 66)]
)
def test_a_type_with_no_decoder_is_inconclusive_and_has_a_size(tmp_path, code, block_size, block_bytes):
    def encode(text):
        return struct.pack("<Q", len(text)) + text

    header = (
        b"GGUF"
        + struct.pack("<IQQ", 3, 1, 1)
        + encode(b"general.architecture")
        + struct.pack("<I", 8)
        + encode(b"other")
    )
    header += encode(b"weight") + struct.pack("<IQQIQ", 2, 256, 32, code, 0)
    contents = header + bytes(-len(header) % 32 + 256 * 32 // block_size * block_bytes)
    (tmp_path / "model.gguf").write_bytes(contents)
    assert validate(tmp_path / "model.gguf")["verdict"] == "inconclusive"
    (tmp_path / "model.gguf").write_bytes(contents[:-40])
    assert list_findings(tmp_path / "model.gguf") == {("truncated", None)}


def test_a_few_undecodable_tensors_are_named(source, tmp_path):
    blocks = np.zeros((128, gguf.GGML_QUANT_SIZES[Type.IQ2_XXS][1]), np.uint8)
    result = validate(
        write_changed(source, tmp_path, change_tensor(K, lambda _: (blocks, Type.IQ2_XXS))),
        "--against",
        source,
    )
    assert (result["verdict"], [finding["rule"] for finding in result["findings"]]) == (
        "pass",
        ["tensor-undecodable"],
    )
    assert "the values of 1 tensor in IQ2_XXS" in result["unchecked"]


def test_an_unknown_converter_is_compared_as_far_as_it_can_be(tmp_path):
    source = make_decoder(tmp_path / "source", "qwen3")
    file = convert_decoder(source)
    file.architecture = "other"
    result = validate(file.write(tmp_path / "model.gguf"), "--against", source)
    assert (result["verdict"], list_relations(result)) == ("pass", {"identical"})
    file.tensors[K] = interleave_rows(file.tensors[K], 2)
    assert validate(file.write(tmp_path / "model.gguf"), "--against", source)["verdict"] == "inconclusive"
    file.tensors[K][5] = 1
    file.keys[".rope.freq_base"] = 1e4
    assert list_findings(file.write(tmp_path / "model.gguf"), "--against", source) == {
        ("source-differs", K),
        ("config-changed", "rope_theta"),
    }


def remove_last_layer(tensors):
    for name in [name for name in tensors if ".layers.1." in name]:
        del tensors[name]


@pytest.mark.parametrize("model_type", ["llama", "unknown"])
@pytest.mark.parametrize(
    ("weights", "fields", "rule", "subject"),
    [
        (remove_last_layer, {}, "tensor-missing", "model.layers.1"),
        (None, {"num_hidden_layers": 1}, "tensor-unexpected", "model.layers.1"),
        (None, {"vocab_size": 384}, "tensor-shape", "vocab_size"),
        (lambda tensors: tensors.pop("lm_head.weight"), {}, "tensor-missing", "lm_head.weight"),
        (None, {"tie_word_embeddings": True}, "tied-head-differs", "lm_head.weight"),
        (None, {"pad_token_id": 320}, "token-id", "pad_token_id"),
        (None, {"eos_token_id": [3, 4]}, "token-id", "eos_token_id"),
        (None, {"dtype": "float16"}, "dtype-mismatch", "dtype"),
        (None, {"rms_norm_eps": float("nan")}, "config-value", "rms_norm_eps"),
    ],
)
def test_config_tokenizer_and_tensors_must_agree(
    source, tmp_path, model_type, weights, fields, rule, subject
):
    copy_fixture(source, tmp_path, weights, model_type=model_type, architectures=["XForCausalLM"], **fields)
    assert list_findings(tmp_path, "--skip-forward") == {(rule, subject)}


@pytest.mark.parametrize(
    ("fields", "subject", "verdict"),
    [
        ({"hidden_act": "relu2"}, "hidden_act", "pass"),
        ({"hidden_act": "swiglu"}, "hidden_act", "fail"),
        ({"rope_scaling": {"type": "yarn", "factor": 2.0}}, "rope_scaling.type", "pass"),
        ({"rope_scaling": {"type": "other"}}, "rope_scaling.type", "fail"),
        ({"hidden_size": 256.0}, "hidden_size", "fail"),
        ({"quantization_config": {}}, "quantization_config", "fail"),
    ],
)
def test_an_option_fails_only_if_transformers_lacks_it(source, tmp_path, fields, subject, verdict):
    result = validate(copy_fixture(source, tmp_path, **fields))
    assert ([finding["tensor"] for finding in result["findings"]], result["verdict"]) == ([subject], verdict)


def test_a_tokenizer_must_fit_the_embedding(source, tmp_path):
    path = copy_fixture(source, tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["added_tokens"].append({"id": 320, "content": "<pad>"})
    path.write_text(json.dumps(tokenizer))
    assert list_findings(tmp_path) == {("vocabulary-size", "tokens")}
    assert list_findings(tmp_path, "--against", tmp_path) == {("source-inconsistent", "tokens")}
    path.write_text(json.dumps(tokenizer)[:500])
    assert list_findings(tmp_path) == {("tokenizer-unreadable", None)}


@pytest.mark.parametrize("base", [{}, {"model_type": "unknown"}, {"hidden_act": "relu"}])
@pytest.mark.parametrize(
    ("weights", "fields"),
    [
        (None, {"rms_norm_eps": 1e-6}),
        (None, {"rope_theta": None}),
        (None, {"num_hidden_layers": 3}),
        (remove_last_layer, {"num_hidden_layers": 1}),
    ],
)
def test_a_changed_field_is_one_error(tmp_path, base, weights, fields):
    source = copy_fixture(make_decoder(tmp_path / "made"), tmp_path / "source", **base)
    result = validate(copy_fixture(source, tmp_path / "export", weights, **fields), "--against", source)
    assert [(f["rule"], f["tensor"]) for f in result["findings"] if f["severity"] == "error"] == [
        ("config-changed", *fields)
    ]


def test_what_transformers_also_loads_passes(tmp_path):
    """No prefix, new names for the same fields, a copy of a tied head, and buffers."""
    for model_type in ("llama", "unknown"):
        source = make_decoder(tmp_path / model_type, model_type, tie_word_embeddings=True)
        rope = {"rope_theta": 5000, "rope_type": "default"}
        export = copy_fixture(
            source, tmp_path / "export", rope_theta=None, rope_parameters=rope, use_cache=False
        )
        tensors = {
            name.removeprefix("model."): tensor for name, tensor in load(source / "model.safetensors").items()
        }
        tensors |= {
            "lm_head.weight": tensors["embed_tokens.weight"],
            "layers.0.masked_bias": np.array(-np.inf, np.float16),
        }
        save(export / "model.safetensors", tensors)
        assert list_findings(export, "--against", source) == set()
        assert list_findings(source, "--against", export) == set()


def test_an_empty_config_fails(source, tmp_path):
    (copy_fixture(source, tmp_path) / "config.json").write_text("{}")
    assert list_findings(tmp_path, "--against", source) == {("config-missing", "model_type")}


def test_the_gate_takes_a_gguf_file(source, tmp_path):
    assert run("gate", convert_decoder(source).quantize(Type.Q8_0).write(tmp_path / "model.gguf")).status == 0
