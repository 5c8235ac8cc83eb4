"""No command passes on nothing, ignores an option, misreads its tokens or loses a result."""

import json
import resource
import shutil
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import numpy as np
import pytest
import ulpgate
from harness import EXPORTS, FIXTURES, PROGRAM, ROOT, assert_rejected, copy_fixture, load, run, save

MODEL = FIXTURES / "limite-relu2"


@pytest.mark.parametrize(
    "arguments",
    [
        ("validate", MODEL, "--against", ""),
        ("validate", MODEL, "--against="),
        ("drift", MODEL, "--baseline", ""),
        ("gate", "", "--filter", "operator/tanh"),
    ],
)
def test_an_empty_value_is_rejected(arguments):
    assert_rejected(run(*arguments), "empty value")


def test_recording_digests_rejects_options_that_it_would_ignore(tmp_path):
    assert_rejected(
        run("gate", MODEL, "--record-digests", tmp_path / "d", "--json", tmp_path / "j"), "--json"
    )


def test_listing_checks_rejects_reports_that_it_would_not_write(tmp_path):
    assert_rejected(run("gate", "--list", "--junit", tmp_path / "x"), "--junit")


def trace_tokens(tmp_path, contents):
    (tmp_path / "tokens").write_text(contents)
    return run("trace", MODEL, "--tokens", tmp_path / "tokens", "--stages", "embed", "-o", tmp_path / "t")


@pytest.mark.parametrize(
    "contents",
    [
        "3 14 15",
        "\ufeff3\r\n14\r\n15\r\n\r\n",
        "3, 14,\n15\n",
        '"3","14","15"\n',
        "input_ids\n3\n14\n15\n",
        ",0\n0,3\n1,14\n2,15\n",
        '"";"id"\r"0";"3"\r"1";"14"\r;\r"2";"15"\r',
        "[ 3 14\n 15]",
        "tensor([[ 3, 14, 15]], device='cuda:0', dtype=torch.int32)",
        '{"input_ids": [[0, 0, 3, 14, 15]], "attention_mask": [[0, 0, 1, 1, 1]]}',
    ],
)
def test_tokens_are_read_as_people_save_them(tmp_path, contents):
    assert trace_tokens(tmp_path, contents).status == 0
    assert load(tmp_path / "t")["input_ids"].tolist() == [3, 14, 15]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("3 14\n15 9\n", "could be a table or a batch"),
        (",\n0,\n1,\n", "is empty"),
        ("3,,15", "the cell of token 1 is empty"),
        ("[[3, 14], [15, 9]]", "one list"),
        ("[3 14 ... 15]", "ids are missing"),
        ("3 1.5", "token 1 is 1.5"),
    ],
)
def test_ambiguous_tokens_are_rejected_with_the_cause(tmp_path, contents, cause):
    assert_rejected(trace_tokens(tmp_path, contents), cause)


def test_an_npy_header_may_be_any_python_literal(tmp_path):
    np.save(tmp_path / "a.npy", np.array([3, 14]))
    (tmp_path / "a.npy").write_bytes(
        (tmp_path / "a.npy").read_bytes().replace(b"'", b'"').replace(b"<i", b"=i")
    )
    assert run("trace", MODEL, "--tokens", tmp_path / "a.npy", "-o", tmp_path / "t").status == 0


def copy_model(directory, **fields):
    shutil.copytree(FIXTURES / "limite-a", directory, ignore=shutil.ignore_patterns("contract*", "pytorch*"))
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | fields))
    return directory


def test_digests_are_bound_to_what_the_prompt_does_not_reach(tmp_path):
    def check_digests(directory):
        return run("gate", directory, "--digests", tmp_path / "digests", "--filter", "golden")

    (tmp_path / "tokens").write_text("1 2 3")
    original = copy_model(tmp_path / "original")
    run("gate", original, "--tokens", tmp_path / "tokens", "--record-digests", tmp_path / "digests")
    assert check_digests(copy_model(tmp_path / "resaved", transformers_version="99")).status == 0
    assert "changes the formula" in check_digests(copy_model(tmp_path / "window", sliding_window=5)).out
    weights = load(original / "model.safetensors")
    weights["model.value_embeds.weight"][200] = 0
    save(original / "model.safetensors", weights)
    assert "the weights are not those recorded" in check_digests(original).out


def test_a_baseline_is_bound_to_its_run_and_needs_its_values(tmp_path):
    trace, baseline = load(MODEL / "pytorch-eager.safetensors"), tmp_path / "baseline.json"
    first = ulpgate.drift(MODEL, trace=trace)
    assert first.verdict is None
    first.save(baseline)
    assert ulpgate.drift(MODEL, trace=trace, baseline=baseline)
    assert_rejected(
        run("drift", MODEL, "--tokens", MODEL / "tokens.json", "--dtype", "fp16", "--baseline", baseline),
        "in bf16, not fp16",
    )
    damaged = trace["layers.0.mlp.down"].copy()
    damaged[0, 0] = np.nan
    for changed in (
        trace | {"layers.0.mlp.down": damaged},
        {k: v for k, v in trace.items() if k != "logits"},
    ):
        assert ulpgate.drift(MODEL, trace=changed, baseline=baseline).verdict == "fail"


def test_only_the_paths_that_ran_are_listed():
    assert len(run("gate", "--filter", "golden/limite-relu2", "--json", "-").json["cpu_paths"]) == 1


def test_a_config_that_is_named_applies_to_a_native_file(tmp_path):
    shutil.copy(EXPORTS / "native.pth", tmp_path)
    (tmp_path / "config.json").write_text('{"torch_dtype": "bfloat16"}')
    assert run("stages", tmp_path / "config.json", "--json", "-").json["stages"][0]["format"] == "bf16"


def test_outputs_keep_links_logs_and_the_verdict(tmp_path):
    (tmp_path / "link").symlink_to("result.json")
    run("validate", MODEL, "--json", tmp_path / "link")
    assert json.loads((tmp_path / "result.json").read_text())["verdict"] == "pass"

    (tmp_path / "log").write_text("earlier\n")
    for path in ("/dev/stdout", tmp_path / "log"):
        with (tmp_path / "log").open("a") as log:
            subprocess.run([PROGRAM, "validate", MODEL, "--markdown", path], stdout=log, check=False)
    assert (tmp_path / "log").read_text().startswith("earlier\n#")

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    result = run("validate", MODEL, "--json", tmp_path / "large.json", preexec_fn=limit_file_size)
    assert (result.status, "PASS" in result.out) == (2, True)


def test_junit_is_valid_xml_for_any_path(tmp_path):
    directory = copy_model(tmp_path / "a\ufffeb")
    run("gate", directory, "--filter", "overflow", "--junit", tmp_path / "junit.xml")
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().tag.startswith("testsuite")


def test_the_recorder_keeps_its_complete_stages(tmp_path):
    with pytest.raises(ulpgate.Error, match="cannot be written"):
        ulpgate.Recorder(tmp_path / "absent" / "t", [1])

    def record_last_logits():
        with ulpgate.Recorder(tmp_path / "t", [1, 2, 3]) as record:
            for row_count in (2, 1):
                record("embed", np.ones((row_count, 8), np.float32))
                record("logits", np.ones((1, 8), np.float32))

    with pytest.raises(ulpgate.Error, match="logits"):
        record_last_logits()
    assert set(load(tmp_path / "t")) == {"input_ids", "embed"}


def test_a_model_whose_file_changed_is_rejected(tmp_path):
    model = ulpgate.Model(copy_model(tmp_path / "model"))
    (tmp_path / "model/model.safetensors").write_bytes(b"")
    with pytest.raises(ulpgate.Error, match="has changed"):
        model.trace([1])


def start_python(code):
    prefix = f"import sys; sys.path.insert(0, {str(ROOT / 'build/python')!r}); import numpy as np, ulpgate\n"
    return subprocess.Popen(
        [sys.executable, "-c", prefix + code], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def test_python_jobs_stop_on_ctrl_c_and_at_exit():
    job = (
        "x = np.ones((64, 8192, 128), 'f2'); job = lambda: ulpgate.assert_conforms('attention', x, x, x, x)\n"
    )
    child = start_python(
        job + "import signal; signal.signal(2, signal.default_int_handler); print(flush=True); job()"
    )
    child.stdout.readline()
    time.sleep(0.5)
    child.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in child.communicate(timeout=20)[1]
    child = start_python(
        job + "import threading, time; threading.Thread(target=job, daemon=True).start(); time.sleep(0.5)"
    )
    child.communicate(timeout=20)
    assert child.returncode == 0


def test_results_do_not_depend_on_the_hosts_numeric_state():
    probe = (
        "import hashlib; x = np.arange(65536, dtype='u2').view('f2').astype('f4'); {}\n"
        "print(hashlib.sha256(ulpgate.gelu(x[14000:20000] * -1).tobytes()).hexdigest())\n"
        f"print(ulpgate.validate({str(FIXTURES / 'limite-b')!r})['input_digests'])"
    )
    change = (
        "import ctypes.util; load = lambda name: ctypes.CDLL(ctypes.util.find_library(name));"
        "load('mpfr').mpfr_set_emin(ctypes.c_long(-40)); load('m').fesetround(0xC00)"
    )
    expected, actual = (start_python(probe.format(code)).communicate()[0] for code in ("pass", change))
    assert actual == expected != b""


def test_a_gate_on_nan_is_inconclusive(tmp_path):
    def poison(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"][0, 0] = np.nan

    result = run(
        "gate", copy_fixture("limite-a", tmp_path, poison), "--filter", "model/", "--junit", tmp_path / "j"
    )
    assert (result.status, "from layers.0.attn.qkv on" in result.out) == (2, True)
    assert 'errors="1"' in (tmp_path / "j").read_text()


@pytest.mark.parametrize("item", ["{},", "[],", '"a",'])
def test_an_oversized_baseline_is_rejected_in_bounded_memory(tmp_path, item):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))

    (tmp_path / "baseline.json").write_text("[" + item * 9_000_000 + "0]")
    result = run("drift", MODEL, "--baseline", tmp_path / "baseline.json", "--threads", 2, preexec_fn=limit)
    assert_rejected(result, "more than 4000000 items")


def test_a_compressed_dump_is_judged_as_a_plain_one(tmp_path):
    trace = load(MODEL / "pytorch-eager.safetensors")
    np.savez_compressed(tmp_path / "dump.npz", **trace)
    paths = (tmp_path / "dump.npz", MODEL / "pytorch-eager.safetensors")
    compressed, plain = (run("check", path, "--model", MODEL, "--json", "-").json["stages"] for path in paths)
    assert compressed == plain
