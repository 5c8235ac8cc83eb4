"""What a CI system reads: JUnit, Markdown and GitHub's annotations, and the example engine."""

import json
import os
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ET

import pytest
import ulpgate
from harness import EXPORTS, FIXTURES, ROOT, run

MODEL = FIXTURES / "limite-a"
ACTIONS = {"env": os.environ | {"GITHUB_ACTIONS": "true"}}
# With the exit status of each.
COMMANDS = {
    "gate": (["gate", "--filter", "operator/rope/bf16/normal"], 0),
    "trace": (["trace", MODEL, "--tokens", MODEL / "tokens.json", "-o", "trace"], 0),
    "stages": (["stages", MODEL], 0),
    "synth": (["synth", "smollm2-135m", "--layers", "1", "-o", "model"], 0),
    "check passes": (["check", MODEL / "pytorch-sdpa.safetensors", "--model", MODEL], 0),
    "check fails": (["check", MODEL / "pytorch-sdpa.safetensors", "--model", MODEL, "--require", "exact"], 1),
    "check is inconclusive": (["check", MODEL / "pytorch-fp64.safetensors", "--model", MODEL], 2),
    "validate passes": (["validate", MODEL], 0),
    "validate fails": (["validate", MODEL, "--against", EXPORTS.parent], 1),
    "drift": (["drift", MODEL, "--length", "8"], 0),
    "drift fails": (["drift", MODEL, "--against", MODEL, "--length", "8", "--max-kl", "1e-12"], 1),
}


def get_junit_status(path):
    suite = ET.parse(path).find("testsuite")
    counts = [len(suite.findall(pattern)) for pattern in ("testcase", "*/failure", "*/error")]
    assert counts == [int(suite.get(name)) for name in ("tests", "failures", "errors")]
    assert counts[0] > 0
    return 1 if counts[1] else 2 if counts[2] else 0


@pytest.mark.parametrize("name", COMMANDS)
def test_each_report_agrees_with_the_exit_status(name, tmp_path):
    args, status = COMMANDS[name]
    result = run(*args, "--junit", "r.xml", "--markdown", "r.md", "--json", "-", cwd=tmp_path, **ACTIONS)
    assert (result.status, get_junit_status(tmp_path / "r.xml")) == (status, status)
    assert result.json["kind"].startswith(args[0])
    assert (tmp_path / "r.md").read_text().startswith("## ")
    has_criterion = name not in ("trace", "stages", "synth", "drift")
    prefix = f"::{'error' if status else 'notice'} title=ulpgate::"
    assert [line[: len(prefix)] for line in result.err.splitlines()] == [prefix] * has_criterion


def test_each_judged_stage_is_a_test_case(tmp_path):
    result = ulpgate.check(MODEL / "pytorch-sdpa.safetensors", MODEL, require="conforming")
    result.save(tmp_path / "r.xml")
    cases = ET.parse(tmp_path / "r.xml").findall("*/testcase")
    assert {case.get("name"): case.find("failure") is not None for case in cases} == {
        stage["name"]: stage["verdict"] == "wider"
        for stage in result["stages"]
        if stage["verdict"] != "unjudged"
    }


def test_a_users_text_is_no_workflow_command(tmp_path):
    lines = run("validate", "100%0A\n::add-mask::x ##[error]", cwd=tmp_path, **ACTIONS).err.splitlines()
    token = lines[0].removeprefix("::stop-commands::")
    assert (len(token), lines[2], len(lines)) == (16, f"::{token}::", 4)
    assert lines[3].startswith("::error title=ulpgate::100%250A")


def test_pytest_shows_no_frame_of_ours(tmp_path):
    (tmp_path / "user_test.py").write_text(
        "import numpy as np, ulpgate\n"
        "x = np.ones((4, 8), np.float16)\n"
        "def test_output(): ulpgate.assert_conforms('silu', x, x)\n"
        "def test_kernel(): ulpgate.check_kernel('silu', lambda x: x, x, save_to='.')\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build/python")}
    output = subprocess.run(
        [sys.executable, "-m", "pytest"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    ).stdout
    assert "2 failed" in output
    assert output.count("FAIL silu is wrong") >= 2
    assert "ulpgate/_" not in output


def test_the_example_engine_passes_and_fails_with_another_rope_base(tmp_path):
    model, other = tmp_path / "model", tmp_path / "other"
    run("synth", "smollm2-135m", "--layers", "2", "-o", model)
    shutil.copytree(model, other)
    config = json.loads((model / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rope_theta": 10000.0}))
    subprocess.run(
        [ROOT / "build/examples/small_engine", model, tmp_path / "dump", *map(str, range(100, 132))],
        check=True,
    )
    result = ulpgate.check(tmp_path / "dump", model, match=True)
    assert result, str(result)
    result = ulpgate.check(tmp_path / "dump", other, match=True)
    assert (result.verdict, result["first_wrong_stage"]) == ("fail", "layers.0.attn.q_rope")
