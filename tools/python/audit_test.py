"""Unmodified PyTorch models, judged operator by operator and module by module."""

import copy

import pytest
import ulpgate

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.torch

TEXT = "Rounding errors are small, but they are not random."


class OtherEpsilon(torch.nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.weight = norm.weight

    def forward(self, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self.weight, 0.1)


SWAPS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("model.layers.1.post_attention_layernorm", OtherEpsilon),
    "openai-community/gpt2": ("transformer.h.1.mlp.act", lambda _: torch.nn.SiLU()),
}


@pytest.fixture(
    scope="module", params=[(name, kind) for name in SWAPS for kind in ("eager", "sdpa")], ids=str
)
def pretrained(request):
    name, attention = request.param
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, attn_implementation=attention, num_hidden_layers=2
    )
    return model, transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids, name


def test_each_operator_passes(pretrained):
    model, tokens, _ = pretrained
    result = ulpgate.audit(model, tokens)
    assert result, str(result)
    assert "unjudged" not in str(result)


def test_only_a_swapped_module_fails(pretrained):
    reference, tokens, name = pretrained
    model = copy.deepcopy(reference)
    assert ulpgate.audit(model, tokens, reference=reference)
    path, make_module = SWAPS[name]
    model.set_submodule(path, make_module(model.get_submodule(path)))
    result = ulpgate.audit(model, tokens, reference=reference)
    assert [stage["name"] for stage in result["stages"] if stage["verdict"] == "wrong"] == [path]


def test_a_fault_between_submodules_is_its_parents():
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.factor = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64), 0.5

        def forward(self, x):
            return self.second(x + self.factor * self.first(x))

    torch.manual_seed(0)
    reference = torch.nn.Sequential(Block(), Block()).bfloat16()
    model = copy.deepcopy(reference)
    model[1].factor = 0.6
    result = ulpgate.audit(model, torch.randn(8, 64).bfloat16(), reference=reference)
    assert [stage["name"] for stage in result["stages"] if stage["verdict"] == "wrong"] == [
        "1: the input of second"
    ]
    assert "not 0.5" in str(result)


def test_an_operator_that_cannot_be_judged_is_named():
    class Bessel(torch.nn.Module):
        def forward(self, x):
            return torch.special.i0(x * 2)

    result = ulpgate.audit(Bessel(), torch.ones(4, 4))
    assert result.verdict == "inconclusive"
    assert "i0" in str(result)
