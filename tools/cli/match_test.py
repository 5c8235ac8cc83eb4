"""`check --match`, on traces in the layouts that engines use."""

import json

import numpy as np
import pytest
import ulpgate
from decoder_exports import VOCABULARY_SIZE, make_decoder
from harness import FIXTURES, load, save_checkpoint

TOKENS = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=20)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_decoder(tmp_path_factory.mktemp("model"), "gemma2")


@pytest.fixture
def trace(model):
    return ulpgate.Model(model).trace(TOKENS)


def remove_names(trace, tokens=TOKENS):
    tensors = [tokens, np.arange(len(tokens)), *trace.values()]
    return {f"t{i}": tensors[j] for i, j in enumerate(np.random.default_rng(0).permutation(len(tensors)))}


def list_verdicts(result):
    return [stage["verdict"] for stage in result["stages"]]


def fuse(trace):
    for layer in ("layers.0.", "layers.1."):
        for names in (["attn.q", "attn.k", "attn.v"], ["mlp.up", "mlp.gate"]):
            trace[layer + names[0]] = np.hstack([trace.pop(layer + name).reshape(20, -1) for name in names])
    return trace


def change_heads(change):
    return lambda trace: {name: change(name, x) if x.ndim == 3 else x for name, x in trace.items()}


LAYOUTS = {
    "plain": lambda trace: trace,
    "flat": lambda trace: {name: x.ravel() for name, x in trace.items()},
    "fp32": lambda trace: {name: x.astype(np.float32)[None] for name, x in trace.items()},
    "fused": fuse,
    "heads first": change_heads(lambda _, x: x.swapaxes(0, 1)),
    "tokens last": lambda trace: {
        name: x if x.shape[-1] == 20 else np.moveaxis(x, 0, -1) for name, x in trace.items()
    },
    "interleaved": change_heads(
        lambda _, x: x.reshape(20, -1, 2, 32).swapaxes(2, 3).reshape(x.shape) if x.shape[2] == 64 else x
    ),
    "longer cache": change_heads(
        lambda _, x: np.pad(x.swapaxes(0, 1), [(0, 0), (0, 0), (0, 12)]) if x.shape[2] == 20 else x
    ),
    "last logits": lambda trace: (
        trace | {name: trace[name][-1] for name in ("final_norm", "head.raw", "logits")}
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_matches_and_its_map_repeats_the_result(model, trace, layout):
    del trace["loss"]
    dump = remove_names(LAYOUTS[layout](trace))
    result = ulpgate.check(dump, model, match=True, require="exact")
    assert result, str(result)
    assert list_verdicts(result)[:-1] == ["exact"] * (len(result["stages"]) - 1)
    assert list_verdicts(ulpgate.check(dump, model, names=result["names"])) == list_verdicts(result)


def test_a_stage_may_come_in_parts():
    model = FIXTURES / "limite-a"
    trace = load(model / "pytorch-eager.safetensors")
    tokens = trace.pop("input_ids")
    for name in [name for name in trace if name.endswith(".qkv")]:
        trace |= dict(
            zip([name + part for part in "qkv"], np.split(trace.pop(name), [128, 192], 1), strict=True)
        )
    result = ulpgate.check(remove_names(trace, tokens), model, match=True)
    assert result, str(result)
    assert "layers.3.attn.k" in result["names"].values()


def test_a_right_copy_does_not_hide_the_tensor_that_was_used(model, trace, tmp_path):
    """The dump has the right values of a stage too, but its readers followed from wrong ones."""
    weights = load(model / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] = weights["model.layers.1.mlp.up_proj.weight"][::-1].copy()
    save_checkpoint(tmp_path, json.loads((model / "config.json").read_text()), weights)
    faulty = ulpgate.Model(tmp_path).trace(TOKENS) | {"copy": trace["layers.1.mlp.up"]}
    result = ulpgate.check(remove_names(faulty), model, match=True)
    assert (result.verdict, result["first_wrong_stage"][:12]) == ("fail", "layers.1.mlp")


def test_a_dump_with_two_possible_outputs_does_not_pass(model, trace):
    changed = trace["logits"].copy()
    changed[3, 7] += 1
    dump = remove_names(trace)
    # The two are equal on the sampled token, so the order of their names decides which is judged.
    verdicts = [ulpgate.check(dump | {name: changed}, model, match=True).verdict for name in ("a", "z")]
    assert verdicts == ["fail", "inconclusive"]
    assert ulpgate.check(dump | {"logits": changed}, model, match=True)["first_wrong_stage"] == "logits"
    assert ulpgate.check(dump | {"changed": changed}, model, match=True, names={"changed": None})


def test_a_dump_with_no_logits_or_from_other_tokens_does_not_pass(model, trace):
    partial = {name: x for name, x in trace.items() if name.startswith("layers.")}
    assert ulpgate.check(remove_names(partial), model, match=True).verdict == "inconclusive"
    result = ulpgate.check(remove_names(trace, TOKENS[::-1].copy()), model, match=True)
    assert result.verdict == "fail"


def test_a_map_that_does_not_fit_is_refused(model, trace):
    with pytest.raises(ulpgate.Error, match="cannot be read as logits"):
        ulpgate.check(trace | {"input_ids": TOKENS}, model, match=True, names={"embed": "logits"})


def test_ambiguous_token_ids_are_refused(model, trace):
    with pytest.raises(ulpgate.Error, match="2 lists of integers could be it"):
        ulpgate.check(remove_names(trace) | {"labels": np.roll(TOKENS, 1)}, model, match=True)
