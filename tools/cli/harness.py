"""What the Python tests share: running the program, and reading and writing its files without it."""

import json
import os
import shutil
import struct
import subprocess
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = Path(os.environ.get("ULPGATE_PROGRAM", ROOT / "build" / "ulpgate"))
FIXTURES = ROOT / "golden" / "fixtures"
EXPORTS = FIXTURES / "rwkv6-exports" / "exports"

# Only the tests of annotations expect them.
os.environ.pop("GITHUB_ACTIONS", None)

BF16 = ml_dtypes.bfloat16
DTYPES = {
    "BF16": BF16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "I64": np.int64,
    "I32": np.int32,
    "U32": np.uint32,
    "I8": np.int8,
    "U8": np.uint8,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}


@dataclass
class Run:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def run(*args, **options):
    done = subprocess.run([PROGRAM, *map(str, args)], capture_output=True, text=True, check=False, **options)
    return Run(done.returncode, done.stdout, done.stderr)


def assert_rejected(result, *words):
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1), result
    for word in words:
        assert str(word) in result.err


reported_rules = set()


def validate(path, *more, **options):
    result = run("validate", path, "--json", "-", *more, **options)
    assert result.out, result.err
    assert result.status == {"pass": 0, "fail": 1, "inconclusive": 2}[result.json["verdict"]]
    reported_rules.update(finding["rule"] for finding in result.json["findings"])
    return result.json


def list_findings(path, *more, **options):
    """The rule and subject of each finding of a run that is not inconclusive."""
    result = validate(path, *more, **options)
    assert result["verdict"] != "inconclusive", result["gaps"]
    return {(finding["rule"], finding["tensor"]) for finding in result["findings"]}


def get_only_finding(path, *more):
    (finding,) = validate(path, *more)["findings"]
    return finding


def list_relations(result):
    return {entry["relation"] for entry in result["relations"]}


def measure_peak_memory(*args):
    """Runs the program, which must pass. Returns its peak resident memory in GiB."""
    command = ["/usr/bin/time", "-f", "%M", PROGRAM, *map(str, args)]
    return int(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()[-1]) / 2**20


def read_raw(path):
    contents = Path(path).read_bytes()
    (length,) = struct.unpack("<Q", contents[:8])
    return json.loads(contents[8 : 8 + length]), contents[8 + length :]


def write_raw(path, header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def load(path):
    header, data = read_raw(path)
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(data[slice(*e["data_offsets"])], DTYPES[e["dtype"]]).reshape(e["shape"]).copy()
        for name, e in header.items()
    }


def save(path, tensors):
    header, data = {}, bytearray()
    for name, tensor in tensors.items():
        dtype = next(key for key, known in DTYPES.items() if known == tensor.dtype)
        header[name] = {
            "dtype": dtype,
            "shape": list(tensor.shape),
            "data_offsets": [len(data), len(data) + tensor.nbytes],
        }
        data += tensor.tobytes()
    return write_raw(path, header, bytes(data))


def save_checkpoint(directory, config, tensors):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    return save(directory / "model.safetensors", tensors).parent


def copy_fixture(fixture, directory, weights=None, **config):
    """A copy of a checkpoint. `weights` changes its tensors in place, and None removes a config field.

    `fixture` is a name or a path.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for path in (FIXTURES / fixture).iterdir():
        if "model" in path.name or path.name == "config.json" or path.name.startswith("tokenizer"):
            shutil.copyfile(path, directory / path.name)
    fields = json.loads((directory / "config.json").read_text()) | config
    (directory / "config.json").write_text(
        json.dumps({k: v for k, v in fields.items() if k not in config or v is not None}, indent=2)
    )
    if weights:
        tensors = load(directory / "model.safetensors")
        weights(tensors)
        save(directory / "model.safetensors", tensors)
    return directory


def shard(directory):
    """Splits model.safetensors in two. Returns the index's path."""
    tensors = load(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    weight_map = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save(directory / file, {name: tensor for name, tensor in tensors.items() if weight_map[name] == file})
    index = directory / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return index
