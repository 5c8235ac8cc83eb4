"""`validate` on what torch.save writes."""

import collections
import zipfile

import pytest
from harness import EXPORTS, get_only_finding, list_findings, list_relations, validate

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
NAN = torch.tensor([1.0, torch.nan])


@pytest.fixture(scope="module")
def weights():
    return torch.load(EXPORTS / "native.pth")


def save(contents, path, **options):
    torch.save(contents, path, **options)
    return path


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda weights, extra: {"model_state_dict": weights, "loss": extra}, "loss"),
        (lambda weights, extra: {"model": weights, "ema": {"w": extra}}, "ema.w"),
        (lambda weights, extra: {"model": {"state_dict": weights}, "state": {0: {"m": extra}}}, "state.0.m"),
        (lambda weights, extra: {**weights, "history": [1, (extra,)]}, "history.1.0"),
    ],
)
def test_nested_tensors_are_scanned(tmp_path, weights, is_zip, wrap, name):
    for extra, expected in ((torch.ones(2), set()), (NAN, {("non-finite", name)})):
        path = save(wrap(weights, extra), tmp_path / "m.pth", _use_new_zipfile_serialization=is_zip)
        assert list_findings(path, "--against", EXPORTS.parent, "--skip-forward") == expected


def test_what_a_weights_only_load_takes_is_read(tmp_path):
    model = torch.nn.Linear(4, 4)
    model.weight.is_initialized = True
    optimizer = torch.optim.Adam(model.parameters())
    tagged = torch.ones(2)
    tagged.origin = "test"
    cycle = []
    cycle.append(cycle)
    dtypes = (
        torch.float8_e4m3fn,
        torch.float8_e5m2fnuz,
        torch.uint16,
        torch.complex64,
        torch.complex128,
        torch.bool,
    )
    contents = {
        "model": dict(model.named_parameters()),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(),
        "tensors": [tagged, torch.eye(2).to_sparse(), *(torch.ones(3).to(dtype) for dtype in dtypes)],
        "others": [
            torch.Size([2]),
            torch.bfloat16,
            torch.device("cpu"),
            {1},
            b"\xff",
            bytearray(b"a"),
            1j,
            cycle,
        ],
        "best": (collections.Counter("aa"), torch.tensor(torch.inf)),
    }
    path = save(contents, tmp_path / "m.pt")
    assert torch.load(path, weights_only=True).keys() == contents.keys()
    result = validate(path)
    assert (result["verdict"], result["findings"], result["values_scanned"]) == (
        "pass",
        [],
        20 + 2 + 6 + 12 + 1,
    )
    for dtype in (torch.float8_e4m3fn, torch.complex64):
        assert list_findings(save(contents | {"x": NAN.to(dtype)}, path)) == {("non-finite", "x")}


def test_a_negation_flag_is_applied(tmp_path):
    values = torch.arange(6.0).reshape(2, 3) + 1
    result = validate(
        save({"w": values._neg_view()}, tmp_path / "a.pt"),
        "--against",
        save({"w": -values}, tmp_path / "b.pt"),
    )
    assert list_relations(result) == {"identical"}


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_storage_must_have_its_checksum(tmp_path, has_checksums):
    values = torch.rand(64, 64)
    torch.serialization.set_crc32_options(has_checksums)
    try:
        path = save({"w": values}, tmp_path / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert list_findings(path) == set()
    half = values[32:].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(half, bytes(len(half))))
    assert list_findings(path) == ({("checksum", "w")} if has_checksums else set())


def test_a_legacy_file_that_is_cut_short_is_truncated(tmp_path, weights):
    path = save(weights, tmp_path / "m.pth", _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-10])
    assert list_findings(path) == {("truncated", None)}


def test_transformers_rejects_a_newer_pickle_protocol(tmp_path):
    assert list_findings(save({"w": torch.ones(2)}, tmp_path / "m.pt", pickle_protocol=4)) == set()
    assert list_findings((tmp_path / "m.pt").rename(tmp_path / "m.bin")) == {("pickle-protocol", None)}


def test_an_exponential_nest_is_rejected(tmp_path):
    nest = [torch.ones(1)]
    for _ in range(50):
        nest = [[1, nest], nest]
    assert get_only_finding(save({"w": nest}, tmp_path / "m.pt"))["rule"] == "header"


def test_torchscript_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.pt", "w") as archive:
        for name in ("m/data.pkl", "m/constants.pkl"):
            archive.writestr(name, b"")
    assert "a TorchScript archive" in get_only_finding(tmp_path / "m.pt")["message"]
