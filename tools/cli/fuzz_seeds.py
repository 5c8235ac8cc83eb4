"""Writes a few small, valid inputs for each libFuzzer target: fuzz_seeds.py DIRECTORY"""

import io
import json
import sys
import zipfile
from pathlib import Path

import gguf
import numpy as np
from decoder_exports import Gguf, Type
from harness import EXPORTS, load, save
from quantizers import QUANTIZERS

SEPARATOR = b"\n-----\n"
MODULE = "model.layers.0.self_attn.q_proj."
WEIGHT = np.random.default_rng(0).standard_normal((32, 64), np.float32)
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "num_attention_heads": 1,
    "head_dim": 32,
    "eos_token_id": 1,
}
TOKENIZER = {
    "model": {"vocab": {"a": 0, "aa": 1}, "merges": [["a", "a"]]},
    "added_tokens": [{"id": 2, "content": "b"}],
}


def join_files(weights, config):
    return SEPARATOR.join([weights.read_bytes(), json.dumps(config).encode(), json.dumps(TOKENIZER).encode()])


def make_gguf(architecture):
    keys = {
        ".block_count": 1,
        ".embedding_length": 64,
        ".attention.head_count": 2,
        ".feed_forward_length": 32,
        ".wkv.head_size": 32,
    }
    keys |= {
        ".rope.scaling.factor": 2.0,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": ["a", "b"],
        "tokenizer.ggml.token_type": [1, 3],
    }
    tensors = {
        "blk.0.attn_q.weight": (gguf.quantize(WEIGHT, Type.Q4_0), Type.Q4_0),
        "blk.0.time_mix_w1.weight": (np.ones((2, 144), np.uint8), Type.Q4_K),
        "blk.0.time_mix_lerp_fused.weight": np.ones((5, 1, 1, 4), np.float32),
        "rope_freqs.weight": np.ones(16, np.float32),
    }
    return Gguf(architecture, keys, tensors)


def list_pytorch_files():
    """An archive, and the format that preceded it, whose pickle no checksum guards."""
    with zipfile.ZipFile(EXPORTS / "native.pth") as whole:
        pickle = whole.read("native/data.pkl")
        pickle = pickle[: pickle.index(b"X\x11\0\0\0blocks.0.ln0.bias")] + b"u."
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as part:
            part.writestr("m/data.pkl", pickle)
            part.writestr("m/data/0", bytes(16384), zipfile.ZIP_DEFLATED)
            part.writestr("m/data/1", whole.read("native/data/1"))
    preamble = b"\x80\x02\x8a\x0a" + bytes(10) + b".K\x01.}."
    nested = b"}U\x05model" + pickle[2:-1] + b"sU\x01x]q\xf0h\xf0as."
    storage = b"]U\x011a." + (64).to_bytes(8, "little") + bytes(128)
    return {
        "archive": archive.getvalue(),
        "legacy": preamble + pickle + storage,
        "nested": preamble + nested + storage,
    }


def main(root):
    checkpoints, arrays = root / "validate", root / "npy"
    for directory in (checkpoints, arrays):
        directory.mkdir(parents=True, exist_ok=True)
    save(root / "source.safetensors", {MODULE + "weight": WEIGHT})
    for kind in ("int8", "nf4", "nf4-nested"):
        tensors = load(EXPORTS / kind / "model.safetensors")
        save(checkpoints / kind, {name: t for name, t in tensors.items() if ".4.attention.key." in name})
    for name, quantize in QUANTIZERS.items():
        parts, settings, _ = quantize(WEIGHT)
        path = save(
            checkpoints / name, {MODULE + key: np.asarray(part, order="C") for key, part in parts.items()}
        )
        model_type = "other" if name.startswith("fp8") else "llama"
        path.write_bytes(
            join_files(path, CONFIG | {"model_type": model_type, "quantization_config": settings})
        )
    for architecture in ("llama", "gemma2", "rwkv6", "other"):
        make_gguf(architecture).write(checkpoints / architecture)
    for name, contents in list_pytorch_files().items():
        (checkpoints / name).write_bytes(contents)

    array = np.asfortranarray(np.arange(12, dtype=np.float32).reshape(3, 4))
    np.save(arrays / "array", array)
    np.savez(arrays / "stored", a=array)
    np.savez_compressed(arrays / "deflated", a=array)
    (arrays / "list").write_text(
        json.dumps({"input_ids": [[1, 2.0]], "attention_mask": [[0, 1]], "x": float("nan")})
    )
    (arrays / "printed").write_text("tensor([[1, 2,\n 3]], dtype=torch.int32)")
    (arrays / "table").write_text(',id\r\n0,"5"\r\n1,6\r\n')


if __name__ == "__main__":
    main(Path(sys.argv[1]))
