"""`validate` on changed copies of the GGUF fixture."""

import gguf
import numpy as np
import pytest
from decoder_exports import Gguf, Type, change_tensor, remove_key, set_key
from harness import EXPORTS, FIXTURES, copy_fixture, list_findings, list_relations, load, validate

FUSED = "blk.0.time_mix_lerp_fused.weight"
FIRST = "blk.0.time_mix_first.weight"


def read_fixture():
    reader = gguf.GGUFReader(EXPORTS / "model-f16.gguf")
    keys = {
        key: field.contents()
        for key, field in reader.fields.items()
        if not key.startswith(("GGUF", "general.arch"))
    }
    return Gguf("rwkv6", keys, {tensor.name: np.array(tensor.data) for tensor in reader.tensors})


@pytest.mark.parametrize("kind", [Type.F32, Type.BF16, Type.Q8_0])
def test_weights_divided_in_fp16_may_be_stored_in_any_type(tmp_path, kind):
    file = read_fixture()
    for name, tensor in file.tensors.items():
        if tensor.dtype == np.float16 or name.endswith("w1.weight"):
            file.tensors[name] = (gguf.quantize(tensor.astype(np.float32), kind), kind)
    assert list_findings(file.write(tmp_path / "model.gguf"), "--against", EXPORTS.parent) == set()


@pytest.mark.parametrize(
    ("change", "rule", "subject"),
    [
        *(
            (remove_key(key), "gguf-key", key)
            for key in ("rwkv6.time_mix_extra_dim", "rwkv6.feed_forward_length")
        ),
        *(
            (set_key(key, 96), "tensor-shape", key)
            for key in ("rwkv6.time_decay_extra_dim", "rwkv6.feed_forward_length")
        ),
        (change_tensor(FIRST, np.float16), "gguf-tensor-type", FIRST),
        (change_tensor(FUSED, np.squeeze), "tensor-shape", FUSED),
    ],
)
def test_what_llama_cpp_cannot_run_is_one_finding(tmp_path, change, rule, subject):
    file = read_fixture()
    change(file)
    assert list_findings(file.write(tmp_path / "model.gguf"), "--against", EXPORTS.parent) == {
        (rule, subject)
    }


def test_llama_cpp_fixes_the_head_size_divisor(tmp_path):
    source = copy_fixture("rwkv6-exports", tmp_path, head_size_divisor=1)
    assert list_findings(EXPORTS / "model-f16.gguf", "--against", source) == {
        ("config-changed", "head_size_divisor")
    }


def test_a_family_with_no_gguf_layout_is_compared_by_name(tmp_path):
    tensors = load(FIXTURES / "limite-a/model.safetensors")
    file = Gguf(
        "limite", {}, {name: np.atleast_1d(tensor).astype(np.float32) for name, tensor in tensors.items()}
    )
    result = validate(file.write(tmp_path / "model.gguf"), "--against", FIXTURES / "limite-a")
    assert (result["verdict"], list_relations(result)) == ("pass", {"identical"})
    file.tensors["model.mudd.dense1"] *= 3
    assert list_findings(file.write(tmp_path / "model.gguf"), "--against", FIXTURES / "limite-a") == {
        ("source-differs", "model.mudd.dense1")
    }
