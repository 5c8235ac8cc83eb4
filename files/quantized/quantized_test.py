"""The decoders, through `validate`: a tensor is `identical` to a source only if every bit is."""

import gguf
import numpy as np
import pytest
from decoder_exports import Gguf, Type, make_decoder
from harness import (
    BF16,
    DTYPES,
    copy_fixture,
    get_only_finding,
    list_findings,
    list_relations,
    save,
    save_checkpoint,
    validate,
)
from quantizers import QUANTIZERS, quantize_awq, quantize_gptq

DECODED_TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4".split()  # noqa: SIM905
FP8_TYPES = [dtype for name, dtype in DTYPES.items() if name.startswith("F8")]


def assert_decodes_to(export, expected, tmp_path):
    result = validate(export, "--against", save(tmp_path / "expected.safetensors", {"m.weight": expected}))
    assert (result["findings"], list_relations(result)) == ([], {"identical"})


@pytest.mark.parametrize("name", DECODED_TYPES)
def test_gguf_blocks_decode_as_the_gguf_package_does(tmp_path, name):
    kind = Type[name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(4096, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(blocks, kind)).all(1)
    finite = blocks[is_finite][:3000].reshape(-1, 3 * block_bytes)
    path = Gguf("other", {}, {"m.weight": (finite, kind)}).write(tmp_path / "model.gguf")
    assert_decodes_to(path, gguf.dequantize(finite, kind), tmp_path)
    finite[5, block_bytes : 2 * block_bytes] = blocks[~is_finite][0]
    finding = get_only_finding(Gguf("other", {}, {"m.weight": (finite, kind)}).write(path))
    row, column = map(int, finding["message"].split("[")[1].rstrip("]").split(","))
    assert (finding["rule"], row, column // block_size) == ("non-finite", 5, 1)


@pytest.mark.parametrize("dtype", FP8_TYPES)
def test_every_fp8_code_decodes_as_ml_dtypes_does(tmp_path, dtype):
    codes = np.arange(256, dtype=np.uint8).view(dtype)
    values = codes.astype(np.float32)
    finite = np.isfinite(values)
    assert_decodes_to(
        save(tmp_path / "model.safetensors", {"m.weight": codes[finite]}), values[finite], tmp_path
    )
    message = get_only_finding(save(tmp_path / "model.safetensors", {"m.weight": codes}))["message"]
    assert f"has {np.isnan(values).sum()} NaN and {np.isinf(values).sum()} infinite" in message


WEIGHT = (0.02 * np.random.default_rng(0).standard_normal((192, 320))).astype(BF16).astype(np.float32)


def save_quantized(directory, parts, settings):
    tensors = {f"m.{name}": np.asarray(part, order="C") for name, part in parts.items()}
    return save_checkpoint(directory, {"model_type": "other", "quantization_config": settings}, tensors)


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source.safetensors", {"m.weight": WEIGHT})


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_scaled_format_is_decoded_and_is_within_its_error(tmp_path, source, name):
    parts, settings, decoded = QUANTIZERS[name](WEIGHT)
    export = save_quantized(tmp_path / "export", parts, settings)
    assert_decodes_to(export, decoded.astype(np.float32), tmp_path)
    result = validate(export, "--against", source)
    assert (result["findings"], list_relations(result)) == ([], {"quantized"})
    assert result["relations"][0]["relative_error"] == pytest.approx(
        np.linalg.norm(decoded - WEIGHT) / np.linalg.norm(WEIGHT), 1e-4
    )


@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda weight: 1.3 * weight, "times 1."),
        (lambda weight: weight[::-1], "in another order"),
        (lambda weight: np.where(np.arange(192)[:, None] == 9, -weight, weight), "in row"),
    ],
)
def test_a_quantization_of_other_values_fails(tmp_path, source, name, damage, words):
    finding = get_only_finding(
        save_quantized(tmp_path / "export", *QUANTIZERS[name](damage(WEIGHT))[:2]), "--against", source
    )
    assert finding["rule"] == "source-differs"
    assert words in finding["message"]


def test_gptq_zeros_of_the_other_version_fail(tmp_path, source):
    parts, settings, _ = quantize_gptq(WEIGHT, version=2)
    export = save_quantized(tmp_path / "export", parts, settings | {"checkpoint_format": "gptq"})
    assert list_findings(export, "--against", source) == {("source-differs", "m.qweight")}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_damaged_scale_is_the_one_finding(tmp_path, source, name):
    parts, settings, _ = QUANTIZERS[name](WEIGHT)
    key = next(key for key in parts if "scale" in key)
    scales = np.array(parts[key])
    scales.flat[0] = np.nan
    export = save_quantized(tmp_path / "export", parts | {key: scales}, settings)
    assert list_findings(export, "--against", source) == {("non-finite", f"m.{key}")}
    if scales.size > 6:
        export = save_quantized(tmp_path / "export", parts | {key: parts[key][:-1]}, settings)
        assert list_findings(export, "--against", source) == {("quantization-state", "m.weight")}


def test_unknown_codes_are_inconclusive(tmp_path, source):
    parts = {"W_q": np.ones((96, 320), np.uint8), "scale": np.ones((960, 1), np.float16)}
    export = save_quantized(tmp_path / "export", parts, {"quant_method": "other"})
    assert [validate(export, *more)["verdict"] for more in ([], ["--against", source])] == [
        "inconclusive"
    ] * 2


def equalize_and_quantize(tensors, skipped=None):
    """AWQ: each factor is moved from a matrix's input channels to the tensor that produces them."""
    random = np.random.default_rng(2)
    weights = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    for layer in ("model.layers.0.", "model.layers.1."):
        for producer, consumers in {
            "input_layernorm": [f"self_attn.{x}_proj" for x in "qkv"],
            "self_attn.v_proj": ["self_attn.o_proj"],
            "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
            "mlp.up_proj": ["mlp.down_proj"],
        }.items():
            upstream = weights[f"{layer}{producer}.weight"]
            factors = np.exp(0.4 * random.standard_normal(len(upstream)), dtype=np.float32)
            upstream.T[...] /= factors
            for consumer in consumers:
                weights[f"{layer}{consumer}.weight"] *= 1 if layer + consumer == skipped else factors
    tensors.clear()
    for name, weight in weights.items():
        parts = quantize_awq(weight)[0] if "_proj" in name else {"weight": weight.astype(BF16)}
        tensors |= {
            name.removesuffix("weight") + key: np.ascontiguousarray(part) for key, part in parts.items()
        }


@pytest.mark.parametrize("skipped", [None, "model.layers.1.self_attn.k_proj", "model.layers.0.mlp.down_proj"])
def test_awq_factors_must_cancel(tmp_path, skipped):
    source = make_decoder(tmp_path / "source", num_key_value_heads=4)
    export = copy_fixture(
        source,
        tmp_path / "export",
        lambda t: equalize_and_quantize(t, skipped),
        quantization_config={"quant_method": "awq"},
    )
    result = validate(export, "--against", source)
    assert [finding["tensor"] for finding in result["findings"]] == (
        [f"{skipped}.qweight"] if skipped else []
    )
    assert "equalized" in list_relations(result)


def test_a_changed_norm_is_not_taken_for_equalization(tmp_path):
    norm = "model.layers.0.input_layernorm.weight"

    def quantize(tensors):
        tensors[norm] = (tensors[norm].astype(np.float32) * 1.02).astype(BF16)
        for name in [name for name in tensors if "_proj" in name]:
            parts = quantize_awq(tensors.pop(name).astype(np.float32))[0]
            tensors |= {
                name.removesuffix("weight") + key: np.ascontiguousarray(part) for key, part in parts.items()
            }

    source = make_decoder(tmp_path / "source")
    export = copy_fixture(source, tmp_path / "export", quantize, quantization_config={"quant_method": "awq"})
    assert list_findings(export, "--against", source) == {("source-differs", norm)}
