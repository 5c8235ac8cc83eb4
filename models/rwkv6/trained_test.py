"""A trained RWKV-6 from the rwkv.cpp project, with the logits that it recorded."""

import os
from pathlib import Path

import numpy as np
import pytest
import ulpgate
from harness import run


@pytest.fixture
def directory():
    if "ULPGATE_OUTSIDE_DATA" not in os.environ:
        pytest.skip("ULPGATE_OUTSIDE_DATA does not name the directory that has rwkv6-trained")
    return Path(os.environ["ULPGATE_OUTSIDE_DATA"]) / "rwkv6-trained"


def test_gate_passes(directory):
    result = run("gate", directory)
    assert result.status == 0, result


def test_logits_match_the_recorded_ones(directory):
    logits = ulpgate.Model(directory).trace([34, 105, 110], "logits")["logits"][-1]
    assert np.abs(logits - np.load(directory / "logits.npy").ravel()).max() <= 0.005
