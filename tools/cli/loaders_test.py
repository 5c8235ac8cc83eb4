"""`validate` beside the real programs: what they write must pass, and what they reject must fail."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from decoder_exports import UNLOADABLE, Type, change_tensor, convert_decoder, make_decoder
from harness import (
    copy_fixture,
    list_findings,
    list_relations,
    read_raw,
    save,
    save_checkpoint,
    shard,
    validate,
    write_raw,
)

pytestmark = pytest.mark.loaders
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "Floating-point addition is not associative, so two correct programs can disagree in the last bit. " * 30
)


def download(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(
        name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*"
    )


def run_llama(program, *arguments):
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, check=False, timeout=600
    ).returncode


def is_run_by_llama_cpp(path):
    return run_llama("completion", "-m", path, "-p", "ab", "-n", 2, "-c", 64, "-no-cnv") == 0


def is_loaded_by_transformers(directory):
    """With no tensor left over or missing."""
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
        return not any(report.values()) and bool(model(torch.tensor([[1, 2]])).logits.isfinite().all())
    except Exception:
        return False


def assert_passes(export, source):
    result = validate(export, "--against", source)
    assert (result["verdict"], [f for f in result["findings"] if f["severity"] == "error"]) == ("pass", [])
    assert "unchecked" not in list_relations(result)
    return result


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_decoder(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    return convert_decoder(source).write(tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "gemma2"])
def test_llama_cpp_runs_the_unchanged_file(tmp_path, model_type):
    assert is_run_by_llama_cpp(
        convert_decoder(make_decoder(tmp_path, model_type)).write(tmp_path / "model.gguf")
    )


@pytest.mark.parametrize("name", UNLOADABLE)
def test_llama_cpp_rejects_what_the_quick_tests_say(source, tmp_path, name):
    file = convert_decoder(source)
    UNLOADABLE[name][0](file)
    assert not is_run_by_llama_cpp(file.write(tmp_path / "model.gguf"))


def test_a_random_change_to_a_gguf_header_fails_if_llama_cpp_rejects_it(converted, source, tmp_path):
    contents = converted.read_bytes()
    header_length = contents.index(b"output_norm.weight")
    skipped = range(
        contents.index(b"tokenizer.ggml.tokens") + 40, contents.index(b"tokenizer.ggml.eos_token_id")
    )
    offsets = [offset for offset in range(header_length) if offset not in skipped]
    random = np.random.default_rng(0)
    rejected_count, missed = 0, []
    for offset in random.choice(offsets, 300, replace=False):
        changed = bytearray(contents)
        changed[offset] ^= 1 << random.integers(8)
        (tmp_path / "model.gguf").write_bytes(changed)
        if not is_run_by_llama_cpp(tmp_path / "model.gguf"):
            rejected_count += 1
            if validate(tmp_path / "model.gguf")["verdict"] == "pass":
                missed.append((offset, bytes(changed[max(0, offset - 40) : offset + 8])))
    assert (missed, rejected_count > 100) == ([], True)


@pytest.mark.parametrize("has_importance", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "Q2_K",
        "Q3_K_S",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "IQ4_NL",
        "IQ4_XS",
    ],
)
def test_what_llama_quantize_writes_passes_until_it_is_damaged(
    converted, source, tmp_path, kind, has_importance
):
    options = []
    if has_importance:
        (tmp_path / "text").write_text(TEXT.replace(" ", "_"))
        options = ["--imatrix", tmp_path / "importance.gguf"]
        assert run_llama("imatrix", "-m", converted, "-f", tmp_path / "text", "-c", 64, "-o", options[1]) == 0
    assert run_llama("quantize", *options, converted, tmp_path / "model.gguf", kind) == 0
    assert_passes(tmp_path / "model.gguf", source)
    for change in (
        np.transpose,
        lambda t: t * np.float32(1.6),
        lambda t: t * (np.arange(256) != 3)[:, None].astype(np.float32),
    ):
        file = convert_decoder(source)
        change_tensor("blk.0.attn_output.weight", change)(file)
        assert (
            run_llama("quantize", *options, file.write(tmp_path / "f32.gguf"), tmp_path / "model.gguf", kind)
            == 0
        )
        assert {subject for _, subject in list_findings(tmp_path / "model.gguf", "--against", source)} == {
            "blk.0.attn_output.weight"
        }


def test_what_llama_gguf_split_writes_passes(converted, source, tmp_path):
    assert run_llama("gguf-split", "--split-max-tensors", 8, converted, tmp_path / "model") == 0
    first, second, _ = sorted(tmp_path.iterdir())
    assert_passes(first, source)
    second.unlink()
    assert (is_run_by_llama_cpp(first), validate(first)["verdict"]) == (False, "fail")


def test_a_trained_model_passes_as_gguf(tmp_path):
    directory = Path(download(SMOL))
    assert_passes(convert_decoder(directory).quantize(Type.F16).write(tmp_path / "f16.gguf"), directory)
    assert run_llama("quantize", tmp_path / "f16.gguf", tmp_path / "q.gguf", "Q4_K_M") == 0
    assert_passes(tmp_path / "q.gguf", directory)


def change_header(change):
    def damage(directory):
        header, data = read_raw(directory / "model.safetensors")
        write_raw(directory / "model.safetensors", change(header) or header, data)

    return damage


def change_config(**fields):
    def damage(directory):
        path = directory / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return damage


def change_index(change):
    def damage(directory):
        path = shard(directory)
        path.write_text(json.dumps(change(json.loads(path.read_text()))))

    return damage


def append_bytes(directory):
    with (directory / "model.safetensors").open("ab") as file:
        file.write(bytes(8))


NORM = "model.norm.weight"
CHANGES = {
    "none": lambda directory: None,
    "sharded": shard,
    "null metadata": change_header(lambda header: header.update(__metadata__=None)),
    "list metadata": change_header(lambda header: header.update(__metadata__=["pt"])),
    "null in metadata": change_header(lambda header: header.update(__metadata__={"format": None})),
    "other format": change_header(lambda header: header.update(__metadata__={"format": "np"})),
    "leading space": change_header(lambda header: " " + json.dumps(header)),
    "trailing NUL": change_header(lambda header: json.dumps(header) + "\0"),
    "extra key": change_header(lambda header: header[NORM].update(note=1)),
    "NaN in an extra key": change_header(lambda header: header[NORM].update(note=float("nan"))),
    "float shape": change_header(lambda header: header[NORM].update(shape=[256.0])),
    "leading axis": change_header(lambda header: header[NORM].update(shape=[1, 256])),
    "lower-case dtype": change_header(lambda header: header[NORM].update(dtype="bf16")),
    "trailing bytes": append_bytes,
    "no index metadata": change_index(lambda index: {"weight_map": index["weight_map"]}),
    "empty weight map": change_index(lambda index: index | {"weight_map": {}}),
    "short dtype": change_config(dtype="bf16"),
    "qualified dtype": change_config(dtype="torch.bfloat16"),
    "auto dtype": change_config(dtype="auto"),
    "integer dtype": change_config(dtype="int8"),
    "float size": change_config(hidden_size=256.0),
    "text epsilon": change_config(rms_norm_eps="1e-5"),
    "padding id": change_config(pad_token_id=320),
    "negative padding id": change_config(pad_token_id=-1),
    "no model type": change_config(model_type=None),
    "unknown activation": change_config(hidden_act="swiglu"),
    "unknown rope type": change_config(rope_scaling={"rope_type": "other"}),
    "rope without a factor": change_config(rope_scaling={"rope_type": "yarn"}),
    "empty quantization": change_config(quantization_config={}),
    "named weights": change_config(transformers_weights="other.safetensors"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_transformers_and_validate_agree(source, tmp_path, name):
    CHANGES[name](copy_fixture(source, tmp_path))
    assert validate(tmp_path)["verdict"] == ("pass" if is_loaded_by_transformers(tmp_path) else "fail")


@pytest.mark.parametrize(
    ("name", "model_class"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
        ("google-bert/bert-base-uncased", "AutoModelForPreTraining"),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"),
        (SMOL, "AutoModelForCausalLM"),
    ],
)
def test_what_save_pretrained_writes_passes(tmp_path, name, model_class):
    directory = download(name)
    model = getattr(transformers, model_class).from_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(directory).save_pretrained(tmp_path / "plain")
    model.save_pretrained(tmp_path / "plain")
    model.bfloat16().save_pretrained(tmp_path / "variant", variant="bf16", max_shard_size="50MB")
    for export in ("plain", "variant"):
        assert_passes(tmp_path / export, directory)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    ],
)
def test_what_bitsandbytes_writes_passes(tmp_path, settings, dtype):
    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        download(SMOL), quantization_config=config, dtype=dtype
    )
    model.save_pretrained(tmp_path)
    assert "quantized" in list_relations(assert_passes(tmp_path, download(SMOL)))
    change_config(quantization_config=None)(tmp_path)
    assert not is_loaded_by_transformers(tmp_path)
    assert ("quantization-config", "quantization_config") in list_findings(tmp_path)


@pytest.mark.parametrize(
    "scheme",
    ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "NVFP4A16", "MXFP4A16"],
)
def test_what_compressed_tensors_writes_passes(source, tmp_path, scheme):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if not hasattr(module, "weight_scale"):
            continue
        rows, columns = (*module.weight_scale.shape, 1)[:2]
        blocks = module.weight.data.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
        global_scale = None
        if hasattr(module, "weight_global_scale"):
            global_scale = module.weight_global_scale.data = generate_gparam(blocks.min(), blocks.max())
        scale, zero = calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), module.quantization_scheme.weights, global_scale
        )
        module.weight_scale.data.copy_(scale.reshape(module.weight_scale.shape))
        module.weight_zero_point.data.copy_(zero.reshape(module.weight_scale.shape))
        if hasattr(module, "input_scale"):
            module.input_scale.data.fill_(0.1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert "quantized" in list_relations(assert_passes(tmp_path, source))


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_what_mlx_writes_passes(tmp_path, bits):
    import mlx.core as mx

    weight = mx.random.normal((64, 256), key=mx.random.key(0)).astype(mx.float16)
    parts = dict(
        zip(("m.weight", "m.scales", "m.biases"), map(np.array, mx.quantize(weight, 64, bits)), strict=True)
    )
    export = save_checkpoint(
        tmp_path / "export", {"model_type": "other", "quantization": {"bits": bits, "group_size": 64}}, parts
    )
    assert_passes(export, save(tmp_path / "source.safetensors", {"m.weight": np.array(weight)}))
