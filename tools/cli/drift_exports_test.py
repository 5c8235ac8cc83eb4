"""`drift --against`, beside values computed here from each model's logits."""

import json
from dataclasses import replace

import numpy as np
import pytest
import ulpgate
from decoder_exports import VOCABULARY_SIZE, Type, convert_decoder, make_decoder
from harness import EXPORTS, FIXTURES, assert_rejected, run

LENGTHS = [40, 25, 60, 33, 48, 52]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return make_decoder(tmp_path_factory.mktemp("source"), dtype="float16")


@pytest.fixture(scope="module")
def exports(source):
    directory = source.with_name("exports")
    directory.mkdir()
    return {
        kind: convert_decoder(source).quantize(Type[kind]).write(directory / f"{kind}.gguf")
        for kind in ("Q4_0", "Q8_0", "Q5_0")
    }


@pytest.fixture(scope="module")
def corpus():
    random = np.random.default_rng(0)
    return [random.integers(VOCABULARY_SIZE, size=length).tolist() for length in LENGTHS]


def compute_log_probabilities(path, tokens):
    logits = ulpgate.Model(path).trace(tokens, "logits")["logits"].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def get_mean_kl(result):
    return result["runs"][0]["predictions"]["mean_kl"]


def test_the_table_has_the_values_of_the_logits(source, exports, corpus):
    result = ulpgate.drift(list(exports.values()), corpus, against=source)
    assert [row["storage"] for row in result["runs"]] == ["Q8_0", "Q5_0", "Q4_0"]
    assert [row["differs_from_previous"] for row in result["runs"]] == [False, True, True]
    assert [row["bits_per_weight"] for row in result["runs"]] == pytest.approx([8.5, 5.5, 4.5], abs=0.05)
    pairs = [
        [compute_log_probabilities(path, tokens) for path in (source, exports["Q4_0"])] for tokens in corpus
    ]
    kl = [(np.exp(p) * (p - q)).sum(-1) for p, q in pairs]
    losses = np.concatenate(
        [(p - q)[np.arange(len(p) - 1), t[1:]] for (p, q), t in zip(pairs, corpus, strict=True)]
    )
    every_kl = np.concatenate(kl)

    def compute_error(clusters):
        residuals = [(cluster - every_kl.mean()).sum() / len(every_kl) for cluster in clusters]
        return np.sqrt(np.sum(np.square(residuals)) * len(clusters) / (len(clusters) - 1))

    blocks = [every_kl[np.arange(len(every_kl)) * 16 // len(every_kl) == i] for i in range(16)]
    actual = result["runs"][2]["predictions"]
    # The source's own rounding is in these logits, and not in the report's.
    assert actual["mean_kl"] == pytest.approx(every_kl.mean(), rel=0.01)
    assert actual["mean_kl_standard_error"] == pytest.approx(
        max(compute_error(kl), compute_error(blocks)), rel=0.03
    )
    assert list(actual["kl_percentiles"].values()) == pytest.approx(
        np.quantile(every_kl, [0.5, 0.9, 0.99], method="inverted_cdf"), rel=0.03
    )
    assert actual["perplexity_change"] == pytest.approx(np.expm1(losses.mean()), abs=1e-3)
    agreement = np.concatenate([p.argmax(-1) == q.argmax(-1) for p, q in pairs]).mean()
    assert actual["top_token_agreement"] == pytest.approx(agreement, abs=0.01)


def test_equal_exports_cannot_be_told_apart(source, exports, corpus):
    assert "cannot tell apart" in str(ulpgate.drift([exports["Q4_0"]] * 2, corpus, against=source))


def test_windows_are_prompts_of_their_own(source, exports, corpus):
    tokens = [token for prompt in corpus for token in prompt]
    windows = [tokens[first : first + 100] for first in range(0, len(tokens), 100)]
    cut = ulpgate.drift(exports["Q4_0"], tokens, against=source, window=100)
    assert (cut["prompts"], cut["windows"]) == (1, 3)
    assert get_mean_kl(cut) == pytest.approx(
        get_mean_kl(ulpgate.drift(exports["Q4_0"], windows, against=source))
    )


def test_each_form_of_a_corpus_gives_the_same_result(source, exports, corpus, tmp_path):
    masks = [[1] * len(prompt) + [0] * (60 - len(prompt)) for prompt in corpus]
    batch = {"input_ids": [prompt + [0] * (60 - len(prompt)) for prompt in corpus], "attention_mask": masks}
    expected = get_mean_kl(ulpgate.drift(exports["Q4_0"], corpus, against=source))
    assert get_mean_kl(ulpgate.drift(exports["Q4_0"], batch, against=source)) == expected
    for text in (json.dumps(corpus, indent=1), json.dumps(batch), "\r\n".join(map(json.dumps, corpus))):
        (tmp_path / "corpus").write_text(text)
        result = run(
            "drift", exports["Q4_0"], "--against", source, "--tokens", tmp_path / "corpus", "--json", "-"
        )
        assert get_mean_kl(result.json) == expected


def test_max_kl_is_the_criterion(source, exports):
    kl = [
        row["predictions"]["mean_kl"] for row in ulpgate.drift(list(exports.values()), against=source)["runs"]
    ]
    for limit, status, smallest in [
        (kl[0] / 2, 1, None),
        (kl[1] * 1.01, 1, "Q5_0"),
        (kl[2] * 1.01, 0, "Q4_0"),
    ]:
        result = run("drift", *exports.values(), "--against", source, "--max-kl", limit, "--json", "-")
        assert (result.status, result.json["smallest_within_max_kl"]) == (
            status,
            smallest and str(exports[smallest]),
        )


def test_an_overflow_is_beyond_any_limit():
    model = FIXTURES / "rwkv6-overflow"
    result = run("drift", model, "--rescale-every", 0, "--tokens", model / "tokens.json", "--max-kl", 1000)
    assert (result.status, "not finite" in result.out) == (1, True)


def test_a_quantized_export_needs_its_source():
    assert ulpgate.drift(EXPORTS / "nf4", [1, 2, 3])["excluded_quantization"] == "NF4"
    assert_rejected(run("drift", EXPORTS / "nf4", "--max-kl", 1), "NF4", "--against")
    assert_rejected(run("drift", EXPORTS / "nf4", EXPORTS / "int8"), "--against")
    assert_rejected(
        run("drift", EXPORTS / "nf4", "--against", EXPORTS.parent, "--compare", "h100"), "--compare"
    )


def test_a_trace_is_one_more_run():
    model = FIXTURES / "limite-a"
    trace = model / "pytorch-sdpa.safetensors"
    results = [ulpgate.drift(model, trace=trace, against=against) for against in (None, model)]
    first, second = (
        {row["name"]: row["predictions"]["mean_kl"] for row in result["runs"]} for result in results
    )
    assert (second["port"], second[str(model)]) == pytest.approx((first["port"], first["contract"]))


def test_restoring_a_tensor_gains_what_is_attributed_to_it(source, exports, tmp_path):
    tokens = np.random.default_rng(1).integers(VOCABULARY_SIZE, size=128)
    result = ulpgate.drift(exports["Q5_0"], tokens, against=source, attribute=True)
    estimates = {row["tensor"]: row["fraction"] for row in result["runs"][0]["attribution"]}
    plain = convert_decoder(source)
    assert set(estimates) == {name for name, tensor in plain.tensors.items() if tensor.ndim == 2}
    quantized = convert_decoder(source).quantize(Type.Q5_0)

    def measure_mixture(file, name, other):
        path = replace(file, tensors=file.tensors | {name: other.tensors[name]}).write(
            tmp_path / "mixed.gguf"
        )
        return get_mean_kl(ulpgate.drift(path, tokens, against=source))

    alone = np.array([measure_mixture(plain, name, quantized) for name in estimates])
    assert list(estimates.values()) == pytest.approx(alone / alone.sum(), abs=0.03)
    # A gain also has the tensor's chance correlations with all the others.
    gains = [get_mean_kl(result) - measure_mixture(quantized, name, plain) for name in estimates]
    assert np.argmax(gains) == 0
    assert np.corrcoef(gains, list(estimates.values()))[0, 1] > 0.95
