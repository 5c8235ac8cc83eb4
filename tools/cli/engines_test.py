"""SmolLM2 in real engines, dumped by the programs in examples/ and checked with no names."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import ulpgate
from decoder_exports import Type, convert_decoder, interleave_rows
from transformers_models import load_model, make_checkpoint, torch

pytestmark = pytest.mark.engines

# The first wrong stage and its cause.
EXPECTED_FINDINGS = {
    "rope base": r"(layers\.0\.attn\.q_rope|rope\.\w+) RoPE's base is 10000",
    "epsilon": r"layers\.0\.attn\.norm .*epsilon",
    "permuted weight": r"layers\.7\.attn\.out .*rows are permuted",
}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    directory, tokens = make_checkpoint("pretrained", tmp_path_factory)
    return Path(directory), tokens[0].tolist()


def assert_finding(result, fault):
    if fault is None:
        assert result, str(result)
        assert "16-bit-steps" not in str(result)
        assert sum(stage["verdict"] != "unjudged" for stage in result["stages"]) >= 0.7 * len(
            result["stages"]
        )
        return
    first = next(stage for stage in result["stages"] if stage["name"] == result["first_wrong_stage"])
    assert re.match(EXPECTED_FINDINGS[fault], f"{first['name']} {first['detail']}"), str(result)


def dump_llama_cpp(file, tokens, directory, flash_attention="on"):
    command = ["llama-dump", file.write(directory / "model.gguf"), directory / "dump", *map(str, tokens)]
    environment = os.environ | {"LLAMA_ARG_FLASH_ATTN": flash_attention}
    subprocess.run(command, env=environment, capture_output=True, check=True)
    return directory / "dump"


@pytest.mark.parametrize("flash_attention", ["on", "off"])
@pytest.mark.parametrize(("kind", "repeat_count"), [("BF16", 1), ("F16", 1), ("F16", 3), ("F32", 1)])
def test_llama_cpp_passes(pretrained, tmp_path, kind, repeat_count, flash_attention):
    directory, tokens = pretrained
    dump = dump_llama_cpp(
        convert_decoder(directory).quantize(Type[kind]), tokens * repeat_count, tmp_path, flash_attention
    )
    assert_finding(ulpgate.check(dump, directory, match=True), None)
    assert_finding(ulpgate.check(dump, tmp_path / "model.gguf", match=True), None)


@pytest.mark.parametrize("fault", EXPECTED_FINDINGS)
def test_a_fault_in_llama_cpp_is_found(pretrained, tmp_path, fault):
    directory, tokens = pretrained
    file = convert_decoder(directory)
    if fault == "rope base":
        file.keys[".rope.freq_base"] = 1e4
    elif fault == "epsilon":
        file.keys[".attention.layer_norm_rms_epsilon"] = 1e-3
    else:
        file.tensors["blk.7.attn_output.weight"] = interleave_rows(
            file.tensors["blk.7.attn_output.weight"], 9
        )
    dump = dump_llama_cpp(file.quantize(Type.BF16), tokens, tmp_path)
    assert_finding(ulpgate.check(dump, directory, match=True), fault)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids):
        return self.model(input_ids, use_cache=False).logits


@pytest.mark.parametrize("fault", [None, *EXPECTED_FINDINGS])
def test_onnx_runtime_passes_or_shows_its_fault(pretrained, tmp_path, fault):
    from onnx_dump import dump_tensors

    directory, tokens = pretrained
    model = load_model(directory, torch.float32)
    if fault == "rope base":
        model.model.rotary_emb.inv_freq = 1e4 ** -(torch.arange(0, 64, 2) / 64)
    elif fault == "epsilon":
        model.model.layers[0].input_layernorm.variance_epsilon = 1e-3
    elif fault == "permuted weight":
        weight = model.model.layers[7].self_attn.o_proj.weight
        weight.data = interleave_rows(weight.data, 9)
    torch.onnx.export(
        Logits(model).eval(), (torch.tensor([tokens]),), tmp_path / "model.onnx", optimize=False
    )
    dump_tensors(str(tmp_path / "model.onnx"), str(tmp_path / "dump.npz"), tokens)
    assert_finding(ulpgate.check(tmp_path / "dump.npz", directory, match=True), fault)


def test_a_dictionary_of_jax_arrays_passes(pretrained):
    from jax_port import jnp, run_llama

    directory, tokens = pretrained
    ids = jnp.array(tokens)
    assert_finding(
        ulpgate.check({"input_ids": ids, **run_llama(directory, ids)}, directory, match=True), None
    )
