"""Unmodified Transformers models, recorded and checked with no names."""

import json
import os
import re
import subprocess
import sys

import pytest
import ulpgate
from harness import ROOT, run
from transformers_models import CONFIGS, PRETRAINED, TEXT, load_model, make_checkpoint, torch

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module", params=[*CONFIGS, "pretrained"])
def checkpoint(request, tmp_path_factory):
    return make_checkpoint(request.param, tmp_path_factory)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return make_checkpoint("mistral", tmp_path_factory)


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.safetensors"


def get_judged_fraction(result):
    return sum(stage["verdict"] != "unjudged" for stage in result["stages"]) / len(result["stages"])


@pytest.mark.parametrize(("attention", "min_fraction"), [("eager", 0.9), ("sdpa", 0.7)])
def test_a_recording_passes_and_changes_no_bit(checkpoint, trace, attention, min_fraction):
    directory, tokens = checkpoint
    try:
        model = load_model(directory, torch.bfloat16, attention)
    except ValueError:
        pytest.skip("Transformers has no such attention for this type")
    output = ulpgate.record(model, tokens, trace)
    with torch.no_grad():
        assert torch.equal(output.logits, model(tokens).logits)
    result = ulpgate.check(trace, directory)
    assert result, str(result)
    assert get_judged_fraction(result) >= min_fraction


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("prompt", [None, 14])
def test_a_padded_batch_and_cached_decoding_pass(small, trace, attention, side, prompt):
    directory, tokens = small
    mask = torch.ones(2, 20, dtype=torch.int64)
    mask[1, slice(5) if side == "left" else slice(-3, None)] = 0
    model = load_model(directory, torch.bfloat16, attention)
    ulpgate.record(model, tokens[0, :40].view(2, 20), trace, attention_mask=mask, prompt=prompt)
    result = ulpgate.check(trace, directory)
    assert result, str(result)
    assert get_judged_fraction(result) >= (0.9 if attention == "eager" else 0.7)


def test_a_fault_in_one_sequences_decoding_is_found(small, trace):
    directory, tokens = small
    model = load_model(directory, torch.bfloat16)

    def damage(_module, _inputs, output):
        return (
            output * torch.tensor([1, 1.1], dtype=output.dtype)[:, None, None]
            if output.shape[1] == 1
            else None
        )

    model.model.layers[1].mlp.up_proj.register_forward_hook(damage)
    ulpgate.record(model, tokens.view(2, 24), trace, prompt=20)
    result = ulpgate.check(trace, directory)
    assert (result.verdict, result["sequence"]) == ("fail", 1)
    assert result["first_wrong_stage"].startswith("layers.1.mlp.")


def permute_rows(module):
    module.weight.data = module.weight.data.unflatten(0, (-1, 2, 12)).transpose(1, 2).flatten(0, 2)


FAULTS = {
    "epsilon": (lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5), "attn.norm"),
    "scale": (lambda layer: setattr(layer.self_attn, "scaling", 0.1), "attn.(scores|context)"),
    "rope layout": (lambda layer: permute_rows(layer.self_attn.k_proj), "attn.k(_rope)?"),
    "permuted weight": (lambda layer: permute_rows(layer.self_attn.o_proj), "attn.out"),
    "zero weight": (lambda layer: layer.mlp.down_proj.weight.data.zero_(), "(mlp.down|out|mid)"),
    "activation": (lambda layer: setattr(layer.mlp, "act_fn", torch.nn.GELU()), "mlp.act"),
}


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_in_its_own_stage(small, trace, attention, name):
    directory, tokens = small
    model = load_model(directory, torch.bfloat16, attention)
    plant, role = FAULTS[name]
    plant(model.model.layers[1])
    ulpgate.record(model, tokens, trace)
    result = ulpgate.check(trace, directory)
    wrong = [stage["name"] for stage in result["stages"] if stage["verdict"] == "wrong"]
    assert len(wrong) == 1, str(result)
    assert re.fullmatch(f"layers.1.{role}", wrong[0])
    assert ("weight-rows-permuted" in str(result)) == (name == "permuted weight")


def test_the_output_is_judged_even_if_the_right_logits_were_computed(small, trace):
    directory, tokens = small
    model = load_model(directory, torch.bfloat16)
    model.lm_head.register_forward_hook(lambda *call: call[-1] * 1.01)
    ulpgate.record(model, tokens, trace)
    assert ulpgate.check(trace, directory)["first_wrong_stage"] == "logits"


def test_a_saved_map_repeats_the_result(small, trace, tmp_path):
    directory, tokens = small
    ulpgate.record(load_model(directory, torch.bfloat16), tokens, trace)
    run("check", trace, "--model", directory, "--save-names", tmp_path / "names.json")
    names = json.loads((tmp_path / "names.json").read_text())
    tensors = pytest.importorskip("safetensors.torch").load_file(trace)
    expected = ulpgate.check(trace, directory)["stages"]
    assert ulpgate.check(tensors, directory, names=names)["stages"] == expected
    assert ulpgate.check(trace, directory, names=names)["stages"] == expected


@pytest.mark.parametrize("part", ["model", "method", "function"])
def test_compiled_code_is_refused(small, trace, part):
    directory, tokens = small
    model = load_model(directory, torch.bfloat16)
    if part == "model":
        model = torch.compile(model, backend="eager")
    elif part == "method":
        model.model.layers[1].mlp.compile(backend="eager")
    else:
        del model.model.layers[1].mlp.act_fn
        model.model.layers[1].mlp.act_fn = torch.compile(lambda x: x * x.sigmoid(), backend="eager")
        model(tokens)
    with pytest.raises(ulpgate.Error, match=r"cannot record under torch\.compile"):
        ulpgate.record(model, tokens, trace)
    assert not trace.exists()


def test_a_model_may_be_a_hub_id_and_a_prompt_text(tmp_path, tmp_path_factory):
    _, tokens = make_checkpoint("pretrained", tmp_path_factory)
    model = ulpgate.Model(PRETRAINED, as_torch=True)
    expected = model.trace(tokens, "embed")["embed"]
    assert torch.equal(model.trace("embed", text=TEXT)["embed"], expected)

    (tmp_path / "it's a prompt.txt").write_text(TEXT, "utf-8-sig")
    arguments = [
        "trace",
        PRETRAINED,
        "--text",
        "it's a prompt.txt",
        "--stages",
        "embed",
        "-o",
        "out.safetensors",
    ]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build/python")}
    subprocess.run([sys.executable, "-m", "ulpgate", *arguments], cwd=tmp_path, env=environment, check=True)
    written = pytest.importorskip("safetensors.torch").load_file(tmp_path / "out.safetensors")
    assert torch.equal(written["embed"], expected)
