"""Runs the manual's code blocks, and follows its links. A `py` block is Python that needs PyTorch."""

import os
import re
import subprocess
import sys

import pytest
from harness import PROGRAM, ROOT, reported_rules

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.torch] if list_blocks(page, "py") else [])
        for page in PAGES
        if list_blocks(page, "(?:sh|python|py)")
    ],
)
def test_commands_and_programs_run(tmp_path, page):
    (tmp_path / "golden").symlink_to(ROOT / "golden")
    path = f"{PROGRAM.parent}{os.pathsep}{os.environ['PATH']}"
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PATH": path, "PYTHONPATH": str(ROOT / "build/python")},
        "capture_output": True,
        "text": True,
    }
    for line in "".join(list_blocks(page, "sh")).splitlines():
        result = subprocess.run(line, shell=True, check=False, **options)
        expected_status = int(line.partition("# exits ")[2] or 0)
        assert result.returncode == expected_status, line + result.stdout + result.stderr
    for program in list_blocks(page, "(?:python|py)"):
        result = subprocess.run([sys.executable, "-c", program], check=False, **options)
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_blocks(page, "cpp")], ids=lambda page: page.name
)
def test_cpp_blocks_quote_code_that_the_tests_run(page):
    sources = [*ROOT.glob("examples/*.cpp"), *ROOT.glob("models/*/*.cpp")]
    compiled_lines = {line.strip() for path in sources for line in path.read_text().splitlines()}
    assert set("".join(list_blocks(page, "cpp")).splitlines()) - compiled_lines == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def list_rules():
    sources = [ROOT / "conformance/validate/rules.cpp", *ROOT.glob("models/*/validation.cpp")]
    rules = {
        rule for path in sources for rule in re.findall(r'\{"([\w-]+)", (?:error|warning)', path.read_text())
    }
    assert len(rules) > 50
    return rules


def test_every_rule_is_documented():
    page = (ROOT / "docs/validating-a-checkpoint.md").read_text()
    assert {rule for rule in list_rules() if f"`{rule}`" not in page} == set()


def test_every_rule_was_reported(request):
    """Must be last: it reads what the other tests made `validate` report."""
    options = request.config.option
    if options.keyword or options.lf or options.file_or_dir:
        pytest.skip("only some of the tests ran")
    assert list_rules() - reported_rules == set()
