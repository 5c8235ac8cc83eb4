import hashlib
import json
import os
import pty
import resource
import signal
import subprocess
import time
from xml.etree import ElementTree

import numpy as np
import pytest
from harness import FIXTURES, PROGRAM, assert_rejected, copy_fixture, load, measure_peak_memory, run, shard

LIMITE = FIXTURES / "limite-a"
TOKENS = LIMITE / "tokens.json"


def trace(model, out, *more, tokens=TOKENS):
    return run("trace", model, "--tokens", tokens, "-o", out, *more)


@pytest.mark.parametrize(
    "options", [[], ["--backend", "reference"], ["--chunk", 1, "--threads", 7, "--path", "portable"]]
)
def test_trace_has_the_contracts_bytes(tmp_path, options):
    assert trace(LIMITE, tmp_path / "t", *options).status == 0
    written, expected = load(tmp_path / "t"), load(LIMITE / "contract.safetensors")
    assert {n: (t.shape, t.tobytes()) for n, t in written.items()} == {
        n: (t.shape, t.tobytes()) for n, t in expected.items()
    }


def test_trace_takes_shards_npy_tokens_and_a_stage_filter(tmp_path):
    shard(copy_fixture("limite-a", tmp_path / "model"))
    np.save(tmp_path / "ids.npy", np.array([json.loads(TOKENS.read_text())], dtype=np.int32))
    assert (
        trace(
            tmp_path / "model",
            tmp_path / "t",
            "--stages",
            "layers.[01].out",
            "--stages",
            "loss",
            tokens=tmp_path / "ids.npy",
        ).status
        == 0
    )
    written = load(tmp_path / "t")
    assert set(written) == {"input_ids", "layers.0.out", "layers.1.out", "loss"}
    assert written["loss"] == load(LIMITE / "contract.safetensors")["loss"]


def test_stages_lists_the_tensors_of_a_trace():
    stages = run("stages", LIMITE, "--json", "-").json["stages"]
    shapes = {stage["name"]: tuple(24 if n == "T" else n for n in stage["shape"]) for stage in stages}
    assert shapes | {"input_ids": (24,)} == {
        n: t.shape for n, t in load(LIMITE / "contract.safetensors").items()
    }


def test_synth_gives_known_bytes_and_overwrites_nothing(tmp_path):
    assert run("synth", "limite-1b", "--layers", 1, "--seed", 3, "-o", tmp_path / "m").status == 0
    assert (
        hashlib.sha256((tmp_path / "m" / "model.safetensors").read_bytes()).hexdigest()[:32]
        == "e0dc61142f390c2a401972d74a8dcc76"
    )
    assert_rejected(run("synth", "limite-1b", "--layers", 1, "-o", tmp_path / "m"), "already exists")
    assert trace(tmp_path / "m", tmp_path / "t", "--stages", "head.raw").status == 0
    assert 5 < load(tmp_path / "t")["head.raw"].astype(float).std() < 20


def cut(directory):
    os.truncate(directory / "model.safetensors", 100_000)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda directory: (directory / "config.json").unlink(), ["config.json", "No such file"]),
        (lambda directory: (directory / "model.safetensors").unlink(), ["model.safetensors", "No such file"]),
        (cut, ["model.safetensors", "expected 1286920 bytes, found 100000"]),
        (lambda directory: (directory / "config.json").write_text("{"), ["config.json", "not valid JSON"]),
        (
            lambda directory: copy_fixture("limite-a", directory, intermediate_size=100),
            ["model.safetensors", "gate_proj.weight", "[100, 128]"],
        ),
        (
            lambda directory: copy_fixture("limite-a", directory, final_softcap=30.0),
            ["config.json", "final_softcap"],
        ),
        (lambda directory: (directory / "tokens.json").write_text("[]"), ["tokens.json", "empty"]),
        (
            lambda directory: (directory / "tokens.json").write_text("[1, 256]"),
            ["tokens.json", "token 1 is 256"],
        ),
    ],
)
def test_bad_input_gives_one_message_and_no_output(tmp_path, damage, words):
    directory = copy_fixture("limite-a", tmp_path / "m")
    (directory / "tokens.json").write_text("[1]")
    damage(directory)
    assert_rejected(trace(directory, tmp_path / "t", tokens=directory / "tokens.json"), *words)
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


@pytest.mark.parametrize(
    ("args", "suggestion"),
    [
        (["gaet"], "gate"),
        (["gate", "--filtre", "x"], "--filter"),
        (["synth", "mobius", "-o", "x"], "mobius-12b"),
        (["stages", LIMITE, "--stages", "layer.0.out"], "layers.0.out"),
        (["stages", LIMITE, "--stages", "attn.context"], "layers.0.attn.context"),
        (["stages", LIMITE, "--stages", "mlp.akt"], "layers.0.mlp.act"),
        (["gate", "--filter", "linaer"], "operator/linear/bf16/normal"),
        (["check", "x", "--model", LIMITE, "--require", "conform"], "conforming"),
    ],
)
def test_misspelled_name_gets_a_suggestion(args, suggestion):
    assert_rejected(run(*args), f"did you mean {suggestion}?")


@pytest.mark.parametrize("command", ["gate", "trace", "check", "validate", "drift", "stages", "synth"])
def test_help_has_an_example(command):
    assert f"Example:\n  ulpgate {command}" in run(command, "--help").out


def test_gate_writes_json_junit_and_markdown(tmp_path):
    result = run(
        "gate",
        "--filter",
        "proof/softcap/16-bit",
        "--seed",
        5,
        "--json",
        "-",
        "--junit",
        tmp_path / "x",
        "--markdown",
        tmp_path / "m",
    ).json
    assert (result["format_version"], result["verdict"], result["seed"]) == (1, "pass", 5)
    assert result["checks"][0]["figures"]["first input that gives a"] == 125
    assert ElementTree.parse(tmp_path / "x").find("testsuite/testcase").get("name") == "proof/softcap/16-bit"
    assert "last gives 0 at -788" in (tmp_path / "m").read_text()
    assert_rejected(run("gate", "--shard", "3/2"), "--shard")


def test_a_failure_of_the_gate_replays(tmp_path):
    assert run("gate", LIMITE, "--record-digests", tmp_path / "my digests").status == 0
    options = ["--digests", tmp_path / "my digests", "--filter", "golden"]
    assert run("gate", LIMITE, *options).status == 0
    failed = run("gate", LIMITE, "--head-mode", "fp32_accumulate", *options)
    command = failed.out.split("replay")[-1].strip().replace("ulpgate", str(PROGRAM), 1)
    replayed = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    assert (failed.status, replayed.returncode) == (1, 1)
    assert "head.raw is the first stage that moved" in replayed.stdout


def test_an_input_is_never_an_output(tmp_path):
    directory = copy_fixture("limite-a", tmp_path / "m")
    (tmp_path / "link").symlink_to(directory / "model.safetensors")
    before = {path: path.read_bytes() for path in directory.iterdir()}
    assert_rejected(trace(directory, tmp_path / "link"), "is an input")
    assert_rejected(
        run("validate", LIMITE, "--against", directory, "--json", directory / "config.json"), "is an input"
    )
    assert_rejected(run("drift", directory, "-o", tmp_path / "x", "--json", tmp_path / "x"), "two outputs")
    assert before == {path: path.read_bytes() for path in directory.iterdir()}


def test_a_full_disk_leaves_the_old_file(tmp_path):
    (tmp_path / "t").write_text("old")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # noqa: E731
    assert_rejected(
        run("trace", LIMITE, "--tokens", TOKENS, "-o", tmp_path / "t", preexec_fn=limit), "cannot be written"
    )
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("t", "old")]


def test_a_closed_pipe_gets_a_message():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [PROGRAM, "stages", LIMITE], stdout=writer, stderr=subprocess.PIPE, text=True, check=False
    )
    assert (done.returncode, done.stderr) == (2, "ulpgate: standard output: cannot be written: Broken pipe\n")


def test_sigint_leaves_no_output(tmp_path):
    with subprocess.Popen(
        [PROGRAM, "synth", "limite-1b", "-o", tmp_path / "m"], stderr=subprocess.PIPE, text=True
    ) as process:
        while len(list(tmp_path.glob("m/.*"))) < 2 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), "interrupted" in process.stderr.read()) == (2, True)
    assert list(tmp_path.iterdir()) == []


def test_progress_and_colour_appear_only_on_a_terminal():
    args = ["gate", "--filter", "model/"]
    piped = run(*args)
    assert (piped.err, "\x1b" in piped.out) == ("", False)
    ours, theirs = pty.openpty()
    subprocess.run([PROGRAM, *args], stdout=theirs, stderr=theirs, check=True, env={})
    shown = os.read(ours, 1 << 16)
    assert b"%  model/" in shown
    assert b"\x1b[1;32mPASS" in shown


@pytest.mark.real_size
def test_tracking_a_long_prompt_takes_no_more_memory(tmp_path):
    peaks = []
    for count in (1024, 16384):
        (tmp_path / "ids").write_text(json.dumps([i * 7 % 128 for i in range(count)]))
        peaks.append(
            measure_peak_memory(
                "gate", FIXTURES / "rwkv6-exports", "--tokens", tmp_path / "ids", "--filter", "overflow"
            )
        )
    assert peaks[1] < 1.1 * peaks[0] + 0.002


def test_exchanged_or_unnamed_paths_are_explained(tmp_path):
    source = FIXTURES / "rwkv6-exports"
    assert_rejected(run("validate", source / "exports" / "nf4", source), "not expected", "--against model/")
    result = run("validate", source, "--against", source / "exports" / "nf4", "--skip-forward")
    assert (result.status, "only the source is quantized" in result.out) == (1, True)
    trace = tmp_path / "trace.safetensors"
    trace.write_bytes((FIXTURES / "limite-a" / "contract.safetensors").read_bytes())
    assert_rejected(
        run("check", source, "--model", trace), "config.json", "expected beside trace.safetensors"
    )
