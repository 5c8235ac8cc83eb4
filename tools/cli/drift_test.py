"""The figures of `drift`, against values computed here from the fixtures with NumPy."""

import json
import shutil

import numpy as np
import pytest
from harness import BF16, FIXTURES, assert_rejected, copy_fixture, load, run, save

LIMITE = FIXTURES / "limite-a"
RWKV = FIXTURES / "rwkv6-a"
OVERFLOW = FIXTURES / "rwkv6-overflow"


def drift(model, *more, tokens=None):
    return run("drift", model, "--tokens", tokens or model / "tokens.json", "--json", "-", *more)


def get_stages(result, name="contract"):
    return {stage["name"]: stage for own in result["runs"] if own["name"] == name for stage in own["stages"]}


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def nucleus(logits, temperature, top_p):
    p = np.exp(log_softmax(logits / temperature))
    order = np.argsort(-logits, kind="stable")
    kept = order[: np.searchsorted(np.cumsum(p[order]), top_p) + 1]
    result = np.zeros_like(p)
    result[kept] = p[kept] / p[kept].sum()
    return result


# The fp64 fixture had weights that were divided in fp16, which moves its logits by about 1e-5.
@pytest.mark.parametrize(
    ("dtype", "trace", "temperature", "top_p"),
    [("fp16", "contract", 0.6, 0.95), ("bf16", "contract-bf16", 1.5, 0.8)],
)
def test_predictions(tmp_path, dtype, trace, temperature, top_p):
    model = copy_fixture("rwkv6-a", tmp_path)
    if temperature != 0.6:
        (model / "generation_config.json").write_text(
            json.dumps({"temperature": temperature, "top_p": top_p})
        )
    result = drift(model, "--dtype", dtype, tokens=RWKV / "tokens.json").json
    found = result["runs"][0]["predictions"]
    ideal, ours = load(RWKV / "pytorch-fp64.safetensors"), load(RWKV / f"{trace}.safetensors")
    expected, logits = ideal["logits"], ours["logits"].astype(float)
    log_p, log_q = log_softmax(expected), log_softmax(logits)
    targets = (np.arange(19), ours["input_ids"][1:])
    sets = [
        (nucleus(a, temperature, top_p), nucleus(b, temperature, top_p))
        for a, b in zip(expected, logits, strict=True)
    ]

    assert found["kl"] == pytest.approx((np.exp(log_p) * (log_p - log_q)).sum(-1), rel=0.02)
    assert found["perplexity_change"] == pytest.approx(
        np.expm1(log_p[targets].mean() - log_q[targets].mean()), abs=2e-5
    )
    assert found["largest_logit_error"] == pytest.approx(abs(logits - expected).max(), rel=0.005)
    assert [top["position"] for top in found["changed_top_tokens"]] == list(
        np.flatnonzero(expected.argmax(-1) != logits.argmax(-1))
    )
    assert found["tokens_entering_or_leaving"] == sum(((a > 0) != (b > 0)).sum() for a, b in sets)
    assert found["mean_sampling_distance"] == pytest.approx(
        np.mean([abs(a - b).sum() / 2 for a, b in sets]), rel=0.01
    )
    for layer in range(5):
        name = f"layers.{layer}.out"
        error = np.linalg.norm(ours[name].astype(float) - ideal[name]) / np.linalg.norm(ideal[name])
        assert get_stages(result)[name]["accumulated"]["relative_rms"] == pytest.approx(error, rel=0.002)


def test_added_error_and_softcap():
    result = drift(LIMITE, "--compare", "dtype,fp32,a100,h100").json
    trace = {name: t.astype(float) for name, t in load(LIMITE / "contract.safetensors").items()}
    gate, up = trace["layers.2.mlp.gate"], trace["layers.2.mlp.up"]
    exact = gate / (1 + np.exp(-gate)) * up
    error, ulp = trace["layers.2.mlp.act"] - exact, 2.0 ** (np.floor(np.log2(abs(exact))) - 7)
    added = get_stages(result)["layers.2.mlp.act"]["added"]
    assert added["rms"] == pytest.approx(np.sqrt((error**2).mean()), rel=1e-9)
    assert added["bias_ulp"] == pytest.approx((error * np.sign(exact)).sum() / ulp.sum(), rel=1e-9)
    assert added["ulp_histogram"] == list(
        np.histogram(abs(error / ulp), [0, 0.25, 0.5, 1, 2, 4, 16, 256, np.inf])[0]
    )

    logits = trace["logits"]
    assert (result["softcap"]["near_top"], result["softcap"]["near_zero"]) == (
        (logits >= 0.99 * 23).sum(),
        (logits <= 0.23).sum(),
    )
    tied = sum(
        counts[counts > 1].sum() for counts in (np.unique(row, return_counts=True)[1] for row in logits[:16])
    )
    assert result["runs"][0]["ties"]["share_of_logits"] == tied / logits[:16].size
    errors = {
        own["name"]: get_stages(result, own["name"])["layers.0.mlp.up"]["added"]["relative_rms"]
        for own in result["runs"][:-1]
    }
    assert errors["other-dtype"] == pytest.approx(errors["contract"] / 8, rel=0.1)
    assert [errors[name] for name in ("fp32", "a100", "h100")] == pytest.approx(
        [errors["contract"]] * 3, rel=0.15
    )


def test_any_precision_gives_the_same_figures():
    model = FIXTURES / "limite-relu2"
    kl = [
        drift(model, *more).json["runs"][0]["predictions"]["mean_kl"] for more in ([], ["--precision", 256])
    ]
    assert kl[0] == pytest.approx(kl[1], rel=1e-9)
    assert_rejected(drift(model, "--precision", 4097), "--precision", "4096")


def test_overflowing_run_gives_a_complete_report(tmp_path):
    result = drift(
        OVERFLOW, "--rescale-every", 0, "-o", tmp_path / "page", "--markdown", tmp_path / "summary"
    )
    assert (result.status, result.json["first_overflow"]) == (
        0,
        json.loads((OVERFLOW / "expected.json").read_text())["rescale_off"]["first_overflow"],
    )
    assert result.json["runs"][0]["predictions"]["non_finite_positions"] == 7
    assert "layers.25.ffn.value" in (tmp_path / "summary").read_text()
    states = dict(drift(OVERFLOW).json["rescale"]["largest_state_by_layer"])
    assert states[16][-1] == abs(load(OVERFLOW / "contract.safetensors")["layers.16.att.state"]).max()


def test_seeded_prompt_is_labelled():
    assert "a seeded random prompt of 256 tokens" in run("drift", FIXTURES / "limite-relu2").out


def test_baseline_passes_conforming_changes_and_fails_a_regression(tmp_path):
    def against_baseline(trace):
        return drift(LIMITE, "--trace", trace, "--baseline", tmp_path / "before.json")

    (tmp_path / "before.json").write_text(drift(LIMITE, "--trace", LIMITE / "pytorch-eager.safetensors").out)
    assert [
        against_baseline(LIMITE / f"{name}.safetensors").status for name in ("contract", "pytorch-sdpa")
    ] == [0, 0]

    dump = load(LIMITE / "pytorch-eager.safetensors")
    exact = (
        dump["layers.3.mlp.norm"].astype(np.float32)
        @ load(LIMITE / "model.safetensors")["model.layers.3.mlp.up_proj.weight"].astype(np.float32).T
    )
    dump["layers.3.mlp.up"] = (exact.view(np.uint32) >> 16).astype(np.uint16).view(BF16)
    result = against_baseline(save(tmp_path / "truncating", dump))
    assert result.status == 1
    assert "error added by layers.3.mlp.up" in [
        change["measure"] for change in result.json["changes"] if change["is_regression"]
    ]
    assert get_stages(result.json, "port")["layers.3.mlp.up"]["added"]["bias_ulp"] == pytest.approx(
        -0.5, abs=0.02
    )
    assert_rejected(run("drift", LIMITE, "--baseline", tmp_path / "before.json"), "another prompt")
    assert_rejected(drift(LIMITE, "--baseline", LIMITE / "config.json"), "is not the JSON of ulpgate drift")


@pytest.mark.browser
@pytest.mark.parametrize("kind", ["limite", "rwkv6", "overflow", "check", "exports"])
def test_the_page_works_offline(tmp_path, kind):
    from playwright.sync_api import sync_playwright

    hostile = copy_fixture("limite-a", tmp_path / "<img src=x onerror=alert(1)>")
    args = {
        "limite": ["drift", hostile, "--compare", "dtype,h100"],
        "rwkv6": ["drift", RWKV],
        "exports": ["drift", hostile, LIMITE, "--against", LIMITE, "--compare", "dtype"],
        "overflow": ["drift", OVERFLOW, "--rescale-every", 0],
        "check": ["check", LIMITE / "pytorch-sdpa.safetensors", "--model", hostile, "--require", "exact"],
    }[kind]
    path = tmp_path / "page.html"
    run(*args, "-o", path)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        events = []
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.on("request", lambda request: events.append(request.url))
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        assert page.locator("img").count() == 0
        figures = page.locator("figure").all()
        assert len(figures) >= {"check": 1, "exports": 2}.get(kind, 7)
        for figure in figures:
            assert figure.locator("path, rect:has(title)").count() > 0
            assert figure.locator("svg").bounding_box()["height"] > 150

        column = 3 if kind == "check" else 5
        table = page.locator("table:has(th)").last
        table.locator("th").nth(column).click()
        raw = [
            text.replace(",", "") for text in table.locator(f"td:nth-child({column + 1})").all_inner_texts()
        ]
        assert list(map(float, raw)) == sorted(map(float, raw), reverse=True)
