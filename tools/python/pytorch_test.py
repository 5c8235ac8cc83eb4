"""PyTorch's own operators and files, which are conforming, and so must raise no alarm."""

import collections
import json
import re

import pytest
import ulpgate
from harness import FIXTURES, measure_peak_memory, run

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
functional = torch.nn.functional

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "Floating-point addition is not associative, so two correct programs can disagree in the last bit. " * 4
)
DTYPES = [torch.bfloat16, torch.float16]


def recurrence(r, k, v, decay, bonus):
    from rwkv6_port import recurrence

    return recurrence(r, k, v, decay, bonus, torch.zeros(*bonus.shape, bonus.shape[1]))[0]


def make_causal_mask(query_count, key_count):
    return torch.ones(query_count, key_count, dtype=torch.bool).tril(key_count - query_count)


OPERATORS = {
    "linear": (functional.linear, {}),
    "rms_norm": (lambda x, weight: functional.rms_norm(x, x.shape[-1:], weight, 1e-6), {"eps": 1e-6}),
    "layer_norm": (lambda x, weight, bias: functional.layer_norm(x, x.shape[-1:], weight, bias), {}),
    "group_norm": (
        lambda x, weight, bias: torch.group_norm(x.float(), 2, weight.float(), bias.float()).to(x.dtype),
        {"groups": 2},
    ),
    "softmax": (lambda x: x.softmax(-1), {}),
    "attention": (
        lambda q, k, v: functional.scaled_dot_product_attention(
            q[None], k[None], v[None], make_causal_mask(q.shape[1], k.shape[1]), enable_gqa=True
        )[0],
        {},
    ),
    "rope": (
        lambda x, cos, sin: cos[:, None] * x + sin[:, None] * x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2),
        {},
    ),
    "softcap": (lambda x: 23 * torch.sigmoid((x.float() + 5) / 7.5), {}),
    "wkv6": (recurrence, {}),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPERATORS)
def test_operators_on_hard_inputs(name, dtype):
    kernel, options = OPERATORS[name]
    assert ulpgate.check_kernel(name, kernel, dtype=dtype, **options)["repeatable"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["sigmoid", "silu", "gelu", "tanh"])
def test_activations_on_every_input(name, dtype):
    x = torch.arange(65536).to(torch.int16).view(dtype)
    assert ulpgate.assert_conforms(name, getattr(functional, name)(x), x, require="conforming")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name", [PRETRAINED, pytest.param("distilbert/distilgpt2", marks=pytest.mark.libraries)]
)
def test_operators_inside_a_pretrained_model(name, dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    judged = collections.Counter()

    class Judged(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            output = function(*args, **(kwargs or {}))
            if function in (functional.linear, functional.silu):
                conforms(function.__name__, output, *args)
            elif function is torch.addmm:
                conforms("linear", output, args[1], args[2].T, args[0])
            elif function is functional.layer_norm:
                conforms("layer_norm", output, args[0], kwargs["weight"], kwargs["bias"], eps=kwargs["eps"])
                conforms(
                    "rms_norm",
                    functional.rms_norm(args[0], args[1], kwargs["weight"], 1e-6),
                    args[0],
                    kwargs["weight"],
                    eps=1e-6,
                )
                conforms("gelu", functional.gelu(output), output)
            elif function is functional.scaled_dot_product_attention:
                conforms("attention", output, *args[:3], scale=kwargs["scale"], require="wider")
                scores = args[0] @ args[1][:, :1].mT
                conforms("softmax", scores.softmax(-1), scores)
            return output

    def conforms(operator, *tensors, require="conforming", **options):
        ulpgate.assert_conforms(operator, *tensors, require=require, **options)
        judged[operator] += 1

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    with torch.inference_mode(), Judged():
        model(**tokens)
    assert judged["linear"] > 20
    assert judged["attention"] > 5


def judge_port(port, directory, path, split=None, **options):
    tokens = torch.tensor(json.loads((directory / "tokens.json").read_text()))
    with torch.inference_mode(), ulpgate.Recorder(path, tokens) as record:
        for part in tokens.split(split or len(tokens)):
            port(part, record)
    return ulpgate.check(path, directory, **options)


@pytest.mark.parametrize("name", ["limite-a", "limite-b", "limite-relu2"])
def test_the_limite_port(tmp_path, name):
    from limite_port import Limite

    directory = FIXTURES / name
    assert judge_port(Limite(directory, fused=False), directory, tmp_path / "t", require="conforming")
    assert judge_port(Limite(directory, torch.float16), directory, tmp_path / "t", dtype="fp16")
    assert judge_port(
        Limite(directory, torch.float32), directory, tmp_path / "t", head_mode="fp32_accumulate"
    )
    for split in (1, 5):
        assert judge_port(Limite(directory), directory, tmp_path / "t", split)


def test_the_rwkv6_port(tmp_path):
    from rwkv6_port import Rwkv6

    directory = FIXTURES / "rwkv6-a"
    for dtype in DTYPES:
        assert judge_port(
            Rwkv6(directory, dtype), directory, tmp_path / "t", 7, dtype=dtype, require="conforming"
        )
    assert judge_port(Rwkv6(directory, torch.float32), directory, tmp_path / "t")


def test_injected_port_fault_gets_its_cause(tmp_path):
    from limite_port import Limite

    port = Limite(FIXTURES / "limite-a")
    port.config["sliding_window"] -= 1
    result = judge_port(port, FIXTURES / "limite-a", tmp_path / "t")
    wrong = {stage["name"]: stage["cause"] for stage in result["stages"] if stage["verdict"] == "wrong"}
    assert wrong == {f"layers.{i}.attn.context": "window-one-short" for i in (0, 1, 2, 4)}


def scale_scores(port):
    port.config["attention_softmax_scale"] *= 1.02


def narrow_frequencies(port):
    port.frequencies = port.frequencies.bfloat16().float()


def narrow_xsa_alpha(port):
    port.weights |= {name: w.bfloat16().float() for name, w in port.weights.items() if "xsa_alpha" in name}


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (scale_scores, r"near 0\.10[12]"),
        (narrow_frequencies, "rope-frequencies-in-16-bits"),
        (narrow_xsa_alpha, "xsa-alpha-narrowed"),
    ],
)
def test_a_ports_own_constants_are_fitted(tmp_path, damage, text, is_fused):
    from limite_port import Limite

    port = Limite(FIXTURES / "limite-a", fused=is_fused)
    damage(port)
    assert re.search(f"FAIL .*{text}", str(judge_port(port, FIXTURES / "limite-a", tmp_path / "t")))


def test_the_recorder_watches_modules(tmp_path):
    from safetensors.torch import load_file

    embedding = torch.nn.Embedding.from_pretrained(
        load_file(FIXTURES / "limite-a/model.safetensors")["model.embed_tokens.weight"]
    )
    tokens = torch.tensor([[5, 9, 2]])
    with ulpgate.Recorder(tmp_path / "t", tokens) as record:
        record.watch(embedding, "embed")
        embedding(tokens)
    assert ulpgate.check(tmp_path / "t", FIXTURES / "limite-a")["stages"][0]["verdict"] == "exact"

    def record_without_calling():
        with ulpgate.Recorder(tmp_path / "u", tokens) as record:
            record.watch(embedding, "embed")

    with pytest.raises(ulpgate.Error, match="embed: the watched module was never called"):
        record_without_calling()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_recorder_refuses_to_split_a_compiled_graph(tmp_path, fullgraph):
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.SiLU())
    tokens = torch.tensor([1, 2])

    def record_compiled():
        with ulpgate.Recorder(tmp_path / "t", tokens) as record:
            record.watch(model[0], "embed")
            torch.compile(model, backend="eager", fullgraph=fullgraph)(tokens)

    torch.compiler.reset()
    with pytest.raises(ulpgate.Error, match=r"embed: cannot be recorded inside torch\.compile"):
        record_compiled()
    assert not (tmp_path / "t").exists()


def test_strides_and_shared_storage(tmp_path):
    from safetensors.torch import save_file

    storage = torch.randn(40, 30)
    tensors = {
        "transposed": storage.T,
        "window": storage[3:20:2, 5:],
        "again": storage,
        "parameter": torch.nn.Parameter(storage[1]),
        "ids": torch.arange(5),
    }
    torch.save({"state_dict": tensors, "step": 7}, tmp_path / "m.pth")
    save_file(
        {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()},
        tmp_path / "m.safetensors",
    )
    result = ulpgate.validate(tmp_path / "m.pth", against=tmp_path / "m.safetensors")
    assert [entry["relation"] for entry in result["relations"]] == ["identical"] * 5


@pytest.mark.parametrize(
    "name",
    ["distilbert/distilgpt2", "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"],
)
def test_pretrained_checkpoints_of_other_architectures_pass(name):
    from huggingface_hub import snapshot_download

    directory = snapshot_download(
        name, allow_patterns=["config.json", "generation_config.json", "model.safetensors"]
    )
    result = run("validate", directory, "--against", directory, "--json", "-").json
    assert (result["verdict"], result["findings"]) == ("pass", [])


@pytest.mark.real_size
def test_a_zip64_file(tmp_path):
    tensors = {str(i): torch.ones(2**15, 2**15, dtype=torch.bfloat16) for i in range(3)}
    tensors["2"][7, 9] = torch.nan
    torch.save(tensors, tmp_path / "m.pth")
    assert "the first is at [7, 9]" in run("validate", tmp_path / "m.pth").out
    tensors["2"][7, 9] = 1
    torch.save(tensors, tmp_path / "m.pth")
    assert measure_peak_memory("validate", tmp_path / "m.pth") < 0.5
    (tmp_path / "m.pth").unlink()
