"""The commands on checkpoints of the real shapes, within the memory that the docs state."""

import json
import shutil

import pytest
from harness import measure_peak_memory, run

pytestmark = pytest.mark.real_size


def synthesized(tmp_path_factory, *args):
    directory = tmp_path_factory.mktemp("model")
    assert run("synth", *args, "-o", directory).status == 0
    yield directory
    shutil.rmtree(directory)


@pytest.fixture(scope="module")
def limite(tmp_path_factory):
    yield from synthesized(tmp_path_factory, "limite-1b")


@pytest.fixture(scope="module", params=[8, 32])
def mobius(tmp_path_factory, request):
    yield from synthesized(tmp_path_factory, "mobius-12b", "--layers", request.param)


def prompt(directory, count):
    (directory / "ids").write_text(json.dumps([i * 7919 % 65536 for i in range(count)]))
    return directory / "ids"


def test_limite_passes_the_gate_past_its_window(limite):
    result = run("gate", limite, "--json", "-").json
    assert (result["verdict"], result["inputs"]["tokens"]) == ("pass", "1030")


def test_limite_is_judged_and_measured(limite, tmp_path):
    run("trace", limite, "--tokens", prompt(tmp_path, 128), "-o", tmp_path / "trace")
    assert measure_peak_memory("check", tmp_path / "trace", "--model", limite) < 4
    assert measure_peak_memory("drift", limite, "-o", tmp_path / "page") < 6
    assert (tmp_path / "page").stat().st_size < 5e6


# One layer's scores for all tokens would take 5 GiB.
def test_limite_allocates_no_square_matrix(limite, tmp_path):
    assert (
        measure_peak_memory(
            "trace", limite, "--tokens", prompt(tmp_path, 16384), "--stages", "loss", "-o", tmp_path / "trace"
        )
        < 3.5
    )


def test_mobius_streams(mobius, tmp_path):
    assert (
        measure_peak_memory("trace", mobius, "--tokens", prompt(tmp_path, 64), "-o", tmp_path / "trace") < 4
    )
    assert measure_peak_memory("gate", mobius) < 4
    assert measure_peak_memory("validate", mobius) < 4
