"""The family beside Transformers, on a trained model and on a small random one of each type."""

import itertools
import json
import sys

import pytest
import ulpgate
from harness import run
from transformers_models import CONFIGS, load_model, make_checkpoint

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.fixture(scope="module", params=[*CONFIGS, "pretrained"])
def checkpoint(request, tmp_path_factory):
    return make_checkpoint(request.param, tmp_path_factory)


@pytest.mark.parametrize("dtype", DTYPES)
def test_logits_are_as_near_to_fp32_as_transformers_own(checkpoint, dtype):
    directory, tokens = checkpoint
    with torch.inference_mode():
        expected, peer = (
            load_model(directory, t)(tokens).logits[0].float() for t in (torch.float32, DTYPES[dtype])
        )
    actual = ulpgate.Model(directory, dtype=dtype, as_torch=True).trace(tokens, "logits")["logits"].float()
    for order in (2, torch.inf):
        assert torch.dist(actual, expected, order) <= 1.5 * torch.dist(peer, expected, order)


def record_stages(model, tokens, path, **arguments):
    """Every stage that is the input or the output of a module."""
    is_gemma = model.config.model_type == "gemma2"
    modules = {
        "attn.norm": "input_layernorm",
        "attn.out": "self_attn.o_proj",
        "mlp.norm": "pre_feedforward_layernorm" if is_gemma else "post_attention_layernorm",
        "out": "",
        **{f"attn.{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
        **{f"mlp.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    }
    if is_gemma:
        modules |= {
            "attn.post_norm": "post_attention_layernorm",
            "mlp.post_norm": "post_feedforward_layernorm",
        }
    if model.config.model_type == "qwen3":
        modules |= {f"attn.{name}": f"self_attn.{name}" for name in ("q_norm", "k_norm")}
    inputs = {"attn.context": "self_attn.o_proj", "mid": modules["mlp.norm"], "mlp.act": "mlp.down_proj"}

    with (
        torch.inference_mode(),
        ulpgate.Recorder(path, {"input_ids": tokens, **arguments}) as record,
        pytest.MonkeyPatch.context() as patch,
    ):

        def watch_input(module, name):
            module.register_forward_pre_hook(lambda _, args: record(name, args[0]))

        # Attention is a function, whose arguments are the rotated queries and keys.
        source = sys.modules[type(model).__module__]
        rotate, layer_indices = source.apply_rotary_pos_emb, itertools.count()

        def record_rotation(q, k, cos, sin):
            i = next(layer_indices)
            if i == 0:
                record("rope.cos", cos)
                record("rope.sin", sin)
            q, k = rotate(q, k, cos, sin)
            return record(f"layers.{i}.attn.q_rope", q), record(f"layers.{i}.attn.k_rope", k)

        patch.setattr(source, "apply_rotary_pos_emb", record_rotation)
        for i, layer in enumerate(model.model.layers):
            for role, name in modules.items():
                record.watch(layer.get_submodule(name), f"layers.{i}.{role}")
            for role, name in inputs.items():
                watch_input(layer.get_submodule(name), f"layers.{i}.{role}")
        record.watch(model.model.embed_tokens, "embed")
        record.watch(model.model.norm, "final_norm")
        if getattr(model.config, "final_logit_softcapping", None):
            record.watch(model.lm_head, "head.raw")
        output = model(tokens, **arguments, output_attentions=model.config._attn_implementation == "eager")
        for i, probabilities in enumerate(output.attentions or ()):
            record(f"layers.{i}.attn.probs", probabilities.transpose(1, 2))
        record("logits", output.logits)


@pytest.mark.parametrize("dtype", DTYPES)
def test_eager_code_has_the_contracts_roundings(checkpoint, dtype, tmp_path):
    directory, tokens = checkpoint
    record_stages(load_model(directory, DTYPES[dtype]), tokens, tmp_path / "trace")
    result = ulpgate.check(tmp_path / "trace", directory, dtype=dtype, require="conforming")
    assert result, result
    unjudged = {stage["name"].split(".")[-1] for stage in result["stages"] if stage["verdict"] == "unjudged"}
    assert unjudged == {"angle", "qk", "scores", "loss"}


@pytest.mark.parametrize("checkpoint", ["mistral"], indirect=True)
@pytest.mark.parametrize("kept", [slice(7, None), slice(None, 30)])
@pytest.mark.parametrize("counts_padding", [False, True])
def test_a_padded_row_is_judged_with_its_mask(checkpoint, kept, counts_padding, tmp_path):
    directory, tokens = checkpoint
    mask = torch.zeros_like(tokens)
    mask[:, kept] = 1
    positions = {} if counts_padding else {"position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}
    model = load_model(directory, torch.bfloat16)
    record_stages(model, tokens, tmp_path / "trace", attention_mask=mask, **positions)
    assert ulpgate.check(tmp_path / "trace", directory, require="conforming")
    without_mask = ulpgate.check(
        tmp_path / "trace", directory, names={"attention_mask": None, "position_ids": None}
    )
    assert without_mask.verdict == "fail"


@pytest.mark.parametrize("checkpoint", ["llama"], indirect=True)
def test_a_fused_add_and_norm_is_wider(checkpoint):
    directory, tokens = checkpoint
    trace = ulpgate.Model(directory, as_torch=True).trace(tokens)
    norm = load_model(directory, torch.bfloat16).model.layers[1].input_layernorm
    total = trace["layers.0.mid"].float() + trace["layers.0.mlp.down"].float()
    trace["layers.1.attn.norm"] = norm(total).bfloat16()
    stages = ulpgate.check(trace | {"input_ids": tokens}, directory)["stages"]
    findings = {stage["name"]: (stage["verdict"], stage["cause"]) for stage in stages}
    assert findings["layers.1.attn.norm"] == ("wider", "input-unrounded")


@pytest.mark.parametrize(
    ("checkpoint", "keeps_softcap"),
    [
        *((name, True) for name in ("llama", "mistral", "qwen2", "qwen3", "gemma2", "pretrained")),
        ("gemma2", False),
    ],
    indirect=["checkpoint"],
)
def test_fused_attention_passes_unless_it_drops_a_softcap(checkpoint, keeps_softcap, tmp_path, monkeypatch):
    directory, tokens = checkpoint
    config = transformers.AutoConfig.from_pretrained(directory)

    # Transformers offers no SDPA for Gemma 2, so its eager attention runs in fp32 instead.
    source = transformers.models.gemma2.modeling_gemma2
    attend = source.eager_attention_forward

    def attend_in_fp32(module, q, k, v, mask, softcap, **options):
        softcap = softcap if keeps_softcap else None
        return attend(module, q.float(), k.float(), v.float(), mask, softcap=softcap, **options)[0].to(
            q.dtype
        ), None

    monkeypatch.setattr(source, "eager_attention_forward", attend_in_fp32)
    model = load_model(directory, torch.bfloat16, "eager" if config.model_type == "gemma2" else "sdpa")
    record_stages(model, tokens, tmp_path / "trace")
    stages = ulpgate.check(tmp_path / "trace", directory)["stages"]
    verdicts = {
        (stage["verdict"], stage["cause"]) for stage in stages if stage["name"].endswith("attn.context")
    }
    assert verdicts == {("wider", None) if keeps_softcap else ("wrong", "tanh-softcap-missing")}


def test_gate_validate_and_drift_pass(checkpoint, tmp_path):
    directory, tokens = checkpoint
    (tmp_path / "tokens.json").write_text(json.dumps(tokens.tolist()))
    for command in ("gate", "drift"):
        result = run(command, directory, "--tokens", tmp_path / "tokens.json")
        assert result.status == 0, result
    result = ulpgate.validate(directory, against=directory)
    assert (result["findings"], result["unchecked"]) == ([], [])
