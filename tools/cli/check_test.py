import json
import re

import numpy as np
import pytest
from harness import BF16, FIXTURES, assert_rejected, load, run, save

LIMITE = FIXTURES / "limite-a"


@pytest.fixture
def dump():
    return load(LIMITE / "pytorch-eager.safetensors")


def check(path, *more):
    return run("check", path, "--model", LIMITE, "--require", "conforming", *more)


def verdicts(path, *more):
    return {stage["name"]: stage["verdict"] for stage in check(path, "--json", "-", *more).json["stages"]}


@pytest.fixture(scope="module")
def clean():
    return verdicts(LIMITE / "pytorch-eager.safetensors")


def in_fp32(dump):
    return {name: t.astype(np.float32) if t.dtype == BF16 else t for name, t in dump.items()}


def test_numpy_files_read_as_safetensors_do(tmp_path, dump, clean):
    np.savez(tmp_path / "a.npz", **{name: t[None] for name, t in in_fp32(dump).items()})
    np.savez_compressed(
        tmp_path / "b.npz", **{name: t.view(np.uint16) if t.dtype == BF16 else t for name, t in dump.items()}
    )
    (tmp_path / "c").mkdir()
    for name, tensor in dump.items():
        np.save(tmp_path / "c" / f"{name}.npy", np.asfortranarray(tensor))
    for name in ("a.npz", "b.npz", "c"):
        assert verdicts(tmp_path / name) == clean, name


def test_heads_may_come_first_or_be_flattened(tmp_path, dump, clean):
    for name, tensor in dump.items():
        if tensor.ndim == 3:
            dump[name] = tensor.reshape(24, -1) if "layers.1" in name else tensor.transpose(1, 0, 2)[None]
    assert verdicts(save(tmp_path / "t", dump)) == clean


def test_masked_scores_are_ignored(tmp_path, dump, clean):
    future = np.triu(np.ones((24, 24), bool), 1)[:, None]
    dump["layers.0.attn.scores"] = np.where(future, -np.inf, dump["layers.0.attn.scores"]).astype(BF16)
    assert verdicts(save(tmp_path / "t", dump)) == clean


def test_q_k_and_v_may_be_separate_tensors(tmp_path, dump, clean):
    for layer in range(5):
        parts = np.split(dump.pop(f"layers.{layer}.attn.qkv"), [128, 192], axis=1)
        dump |= {
            f"layers.{layer}.attn.{name}": part for name, part in zip(("q", "k", "v0"), parts, strict=True)
        }
    del dump["layers.0.attn.v0"]
    assert verdicts(save(tmp_path / "t", dump)) == clean
    dump["layers.2.attn.k"] = -dump["layers.2.attn.k"]
    assert verdicts(save(tmp_path / "t", dump))["layers.2.attn.qkv"] == "wrong"


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x[-1],
        lambda x: x[None, -1:],
        lambda x: x[:, :251],
        lambda x: x[-1, :251],
        lambda x: np.where(np.arange(256) < 251, x, -np.inf).astype(x.dtype),
    ],
)
def test_sliced_logits_are_judged(tmp_path, dump, clean, form):
    logits = dump["logits"]
    assert verdicts(save(tmp_path / "t", dump | {"logits": form(logits)})) == clean | {"loss": "unjudged"}
    logits[-1, 250] += 0.001
    assert verdicts(save(tmp_path / "t", dump | {"logits": form(logits)}))["logits"] == "wrong"


def test_name_map_renames_tensors(tmp_path, dump, clean):
    theirs = {
        re.sub(r"layers\.(\d)\.out$", r"blk\1/resid", name).replace("input_ids", "ids"): t
        for name, t in dump.items()
    }
    theirs |= {"scratch": dump["loss"], "layers.0.mlp.dwon": dump["loss"]}
    (tmp_path / "map").write_bytes(
        b"\xef\xbb\xbf"
        + json.dumps({"blk*/resid": "layers.*.out", "ids": "input_ids", "scratch": None}, indent=1)
        .replace("\n", "\r\n")
        .encode()
    )
    assert verdicts(save(tmp_path / "t", theirs), "--names", tmp_path / "map") == clean
    unknown = check(tmp_path / "t", "--names", tmp_path / "map", "--json", "-").json["unknown"]
    assert unknown == [{"name": "layers.0.mlp.dwon", "nearest": "layers.0.mlp.down"}]


def test_repeated_fault_is_one_line_and_its_cause_is_last(tmp_path, dump):
    for layer in (0, 1, 2, 4):
        x = dump[f"layers.{layer}.mid"].astype(np.float64)
        dump[f"layers.{layer}.mlp.norm"] = (x / np.sqrt((x * x).mean(-1, keepdims=True) + 2**-7)).astype(BF16)
    for name in [name for name in dump if re.search(r"mlp\.(gate|up|act|down)|\d\.out", name)]:
        del dump[name]
    result = run(
        "check",
        save(tmp_path / "t", dump),
        "--model",
        LIMITE,
        "--require",
        "plausible",
        "--json",
        tmp_path / "j",
    )
    assert result.status == 1
    assert re.search(r"mlp.norm +0-2.* wrong +epsilon-of-bf16", result.out)
    assert re.search(
        r"FAIL layers.0.mlp.norm is wrong: .*2\^-7.*\n(.*\n)+  allowed .*\n  actual .*\n$", result.out
    )
    assert json.loads((tmp_path / "j").read_text())["first_wrong_stage"] == "layers.0.mlp.norm"


def test_unrounded_head_fails_and_suggests_head_mode(tmp_path):
    other = ["--head-mode", "fp32_accumulate"]
    run("trace", LIMITE, "--tokens", LIMITE / "tokens.json", "-o", tmp_path / "t", *other)
    assert "pass --head-mode fp32_accumulate" in check(tmp_path / "t").out
    assert check(tmp_path / "t", *other).status == 0


def test_every_passing_verdict_can_be_required():
    trace = LIMITE / "pytorch-sdpa.safetensors"
    levels = ("exact", "conforming", "wider", "narrower", "plausible")
    statuses = [run("check", trace, "--model", LIMITE, "--require", level).status for level in levels]
    assert statuses == [1, 1, 0, 0, 0]


def test_an_array_that_is_no_stage_may_be_anything(tmp_path, dump, clean):
    np.savez(tmp_path / "t.npz", prompt="hello", **in_fp32(dump))
    assert verdicts(tmp_path / "t.npz") == clean


def test_layer_outputs_alone_are_inconclusive():
    result = check(LIMITE / "pytorch-fp64.safetensors", "--json", "-")
    assert (result.status, result.json["verdict"]) == (2, "inconclusive")
    assert "layers.0.attn.qkv" in result.json["dump_next"]


def get_last_line(result):
    return result.out.splitlines()[-1]


def test_recording_less_never_passes(tmp_path, dump):
    names = [stage["name"] for stage in run("stages", LIMITE, "--json", "-").json["stages"]]
    for last in ("embed", "rope.angle", "layers.2.out", "head.raw"):
        kept = {"input_ids", *names[: names.index(last) + 1]}
        result = check(save(tmp_path / "t", {name: t for name, t in dump.items() if name in kept}))
        assert result.status == 2
        assert f"the trace ends at {last}" in get_last_line(result)


def test_values_that_are_not_judged_prevent_a_pass(tmp_path, dump):
    def get_outcome(tensors):
        result = check(save(tmp_path / "t", {name: t for name, t in tensors.items() if t is not None}))
        return result.status, result.out

    status, text = get_outcome(dump | {"logits": dump["logits"][-1], "loss": dump["loss"] * np.nan})
    assert (status, "loss is not judged" in text) == (2, True)
    status, text = get_outcome(dump | {"loss": None, "los": dump["loss"]})
    assert (status, "los is not judged" in text) == (2, True)
    cut = dump | {"loss": None, "head.raw": dump["head.raw"][:, :251]}
    assert get_outcome(cut)[0] == 0
    cut["logits"][:, 251:] = 1000
    assert get_outcome(cut)[0] == 1


def test_heads_first_is_read_when_the_shape_is_ambiguous(tmp_path, dump, clean):
    name = "layers.0.attn.q_norm"
    swapped = dump[name].reshape(6, 4, 4, -1).swapaxes(1, 2).reshape(dump[name].shape)
    assert verdicts(save(tmp_path / "t", dump | {name: swapped})) == clean


def test_a_trace_of_another_version_or_architecture_is_rejected(tmp_path):
    run("trace", LIMITE, "--tokens", LIMITE / "tokens.json", "-o", tmp_path / "t")
    contents = (tmp_path / "t").read_bytes()
    for old, new in ((b'"format_version":"1"', b'"format_version":"9"'), (b'"limite"', b'"gemma2"')):
        (tmp_path / "t").write_bytes(contents.replace(old, new, 1))
        assert_rejected(check(tmp_path / "t"), new.decode().split(":")[-1])


def test_invalid_dump_is_rejected(tmp_path, dump):
    def refused(tensors, *words):
        assert_rejected(check(save(tmp_path / "t", tensors)), *words)

    refused(dump | {"embed": dump["embed"].T}, "embed", "[128, 24]", "[24, 128]")
    refused(dump | {"embed": np.stack([dump["embed"]] * 2)}, "embed", "[2, 24, 128]")
    refused(dump | {"embed": dump["embed"].astype(np.float16)}, "--dtype fp16")
    refused({name: t for name, t in dump.items() if name != "input_ids"}, "input_ids")
    refused({"input_ids": dump["input_ids"], "logit": dump["logits"]}, "nothing to judge", "logits")
    refused({"input_ids": dump["input_ids"], "loss": dump["loss"]}, "nothing to judge")
    np.savez(tmp_path / "objects.npz", input_ids=np.array([{}], dtype=object))
    assert_rejected(check(tmp_path / "objects.npz"), "only little-endian numbers")
