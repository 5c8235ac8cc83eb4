"""Each result has the type that its function declares."""

import typing

import numpy as np
import pytest
import typeguard
import ulpgate
from harness import EXPORTS, FIXTURES

MODEL = FIXTURES / "limite-a"
X = np.linspace(-3, 3, 64, dtype=np.float16).reshape(4, 16)


@pytest.mark.parametrize(
    ("function", "args", "options"),
    [
        (ulpgate.assert_conforms, ("silu", X, X), {}),
        (ulpgate.check_kernel, ("silu", ulpgate.silu, X), {}),
        (ulpgate.check_kernel, ("silu", ulpgate.gelu, X), {"save_to": "."}),
        (ulpgate.check, (MODEL / "pytorch-sdpa.safetensors", MODEL), {"match": True}),
        (ulpgate.check, (MODEL / "pytorch-fp64.safetensors", MODEL), {}),
        (ulpgate.validate, (EXPORTS.parent,), {"against": EXPORTS.parent}),
        (ulpgate.validate, (MODEL,), {"against": EXPORTS.parent}),
        (ulpgate.drift, (MODEL, [1, 2, 3]), {}),
        (ulpgate.drift, (MODEL, [1, 2, 3]), {"against": MODEL}),
    ],
)
def test_data_has_its_declared_type(function, args, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        data = function(*args, **options).data
    except ulpgate.ConformanceError as error:
        data = error.result.data
    (declared,) = typing.get_args(function.__annotations__["return"])
    if function is ulpgate.drift:
        data = {key: data[key] for key in declared.__annotations__}
    typeguard.check_type(
        data, declared, collection_check_strategy=typeguard.CollectionCheckStrategy.ALL_ITEMS
    )
