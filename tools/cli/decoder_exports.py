"""Small Llama-family checkpoints for the tests of `validate`, and GGUF files made from them."""

import json
from dataclasses import dataclass, field

import gguf
import numpy as np
from harness import BF16, load, save_checkpoint

Type = gguf.GGMLQuantizationType
ValueType = gguf.GGUFValueType
WIDTH, VOCABULARY_SIZE, HEAD_SIZE = 256, 320, 64


def list_tokens():
    """A byte-level BPE that covers ASCII: a token for each byte, merged pairs, and an end token."""
    bytes_ = [chr(i) for i in range(33, 127)] + [chr(256 + i) for i in range(162)]
    return [*bytes_, *(f"a{letter}" for letter in bytes_[:63]), "<|end|>"]


def make_decoder(directory, model_type="llama", **fields):
    """Two layers of random weights, with a tokenizer."""
    config = {
        "model_type": model_type,
        "num_hidden_layers": 2,
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "vocab_size": VOCABULARY_SIZE,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": HEAD_SIZE,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5000.0,
        "max_position_embeddings": 512,
        "tie_word_embeddings": model_type == "gemma2",
        "eos_token_id": VOCABULARY_SIZE - 1,
        "dtype": "bfloat16",
    }
    if model_type == "gemma2":
        config |= {"query_pre_attn_scalar": HEAD_SIZE, "sliding_window": 8}
    config |= fields
    kv_width = config["num_key_value_heads"] * HEAD_SIZE
    layer = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    layer |= {f"self_attn.{x}_proj": (WIDTH if x in "qo" else kv_width, WIDTH) for x in "qkvo"}
    layer |= {
        "mlp.gate_proj": (2 * WIDTH, WIDTH),
        "mlp.up_proj": (2 * WIDTH, WIDTH),
        "mlp.down_proj": (WIDTH, 2 * WIDTH),
    }
    if model_type == "qwen3":
        layer |= {f"self_attn.{x}_norm": (HEAD_SIZE,) for x in "qk"}
    if model_type == "gemma2":
        layer |= {f"{x}_feedforward_layernorm": (WIDTH,) for x in ("pre", "post")}
    shapes = {f"model.layers.{i}.{name}.weight": shape for i in range(2) for name, shape in layer.items()}
    if model_type == "qwen2" or config.get("attention_bias"):
        letters = "qkv" if model_type == "qwen2" else "qkvo"
        shapes |= {
            f"model.layers.{i}.self_attn.{x}_proj.bias": layer[f"self_attn.{x}_proj"][:1]
            for i in range(2)
            for x in letters
        }
    shapes |= {"model.embed_tokens.weight": (VOCABULARY_SIZE, WIDTH), "model.norm.weight": (WIDTH,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCABULARY_SIZE, WIDTH)
    random = np.random.default_rng(0)
    tensors = {
        name: (0.05 * random.standard_normal(shape) + ("norm" in name and model_type != "gemma2")).astype(
            BF16
        )
        for name, shape in shapes.items()
    }
    save_checkpoint(directory, config, tensors)
    tokens = list_tokens()
    tokenizer = {
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(tokens[:-1])},
            "merges": [list(pair) for pair in tokens[256:-1]],
        },
        "added_tokens": [{"id": len(tokens) - 1, "content": tokens[-1], "special": True}],
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    (directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": tokens[-1]}))
    return directory


@dataclass
class Gguf:
    """The contents of a GGUF file, for a test to change before it is written."""

    architecture: str
    keys: dict = field(
        default_factory=dict
    )  # a value, or a value and its type; "." stands for "ARCHITECTURE."
    tensors: dict = field(default_factory=dict)  # an array, or blocks and their type

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        default_types = {
            int: ValueType.UINT32,
            float: ValueType.FLOAT32,
            str: ValueType.STRING,
            list: ValueType.ARRAY,
        }
        for key, entry in self.keys.items():
            value, kind = entry if isinstance(entry, tuple) else (entry, default_types[type(entry)])
            writer.add_key_value(self.architecture + key if key.startswith(".") else key, value, kind)
        for name, entry in self.tensors.items():
            values, kind = entry if isinstance(entry, tuple) else (entry, None)
            writer.add_tensor(name, np.ascontiguousarray(values), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def quantize(self, kind):
        self.tensors = {
            name: (gguf.quantize(t, kind), kind) if t.ndim == 2 else t for name, t in self.tensors.items()
        }
        return self


def interleave_rows(tensor, head_count):
    return tensor.reshape(head_count, 2, -1, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)


def convert_decoder(directory):
    """What llama.cpp's converter makes of a checkpoint, in fp32."""
    config = json.loads((directory / "config.json").read_text())
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    result = Gguf(config["model_type"].replace("mistral", "llama"))
    result.keys = {
        ".block_count": config["num_hidden_layers"],
        ".context_length": config["max_position_embeddings"],
        ".embedding_length": config["hidden_size"],
        ".feed_forward_length": config["intermediate_size"],
        ".attention.head_count": config["num_attention_heads"],
        ".attention.head_count_kv": config["num_key_value_heads"],
        ".attention.key_length": head_size,
        ".attention.value_length": head_size,
        ".attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        ".rope.freq_base": float(config["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in special else 1 for token in tokens],
        "tokenizer.ggml.merges": [
            m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]
        ],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
    }
    if result.architecture == "gemma2":
        result.keys[".attention.sliding_window"] = config["sliding_window"]
    architecture = gguf.MODEL_ARCH[result.architecture.upper()]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, stored in load(directory / "model.safetensors").items():
        tensor = stored.astype(np.float32) + np.float32(result.architecture == "gemma2" and "norm" in name)
        if result.architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            tensor = interleave_rows(tensor, len(tensor) // head_size)
        result.tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = tensor
    scaling = config.get("rope_scaling") or {}
    if scaling.get("rope_type") == "llama3":
        wavelengths = 2 * np.pi * config["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = np.clip((scaling["original_max_position_embeddings"] / wavelengths - low) / (high - low), 0, 1)
        result.tensors["rope_freqs.weight"] = (1 / ((1 - kept) / scaling["factor"] + kept)).astype(np.float32)
    elif scaling:
        result.keys |= {".rope.scaling.type": scaling["rope_type"], ".rope.scaling.factor": scaling["factor"]}
    return result


def set_key(key, value):
    return lambda file: file.keys.update({key: value})


def remove_key(key):
    return lambda file: file.keys.pop(key)


def change_tensor(name, change):
    return lambda file: file.tensors.update({name: change(file.tensors[name])})


def remove_tensors(prefix):
    return lambda file: [file.tensors.pop(name) for name in list(file.tensors) if name.startswith(prefix)]


TOKENS = "tokenizer.ggml.tokens"
# Changes for which llama.cpp rejects a file or aborts, each with the rule and the subject of its one finding.
UNLOADABLE = {
    "integer type": (set_key(".block_count", (2, ValueType.INT32)), "gguf-key", "llama.block_count"),
    "float type": (
        set_key(".rope.freq_base", (5000.0, ValueType.FLOAT64)),
        "gguf-key",
        "llama.rope.freq_base",
    ),
    "no context length": (remove_key(".context_length"), "gguf-key", "llama.context_length"),
    "no epsilon": (remove_key(".attention.layer_norm_rms_epsilon"), "config-missing", "rms_norm_eps"),
    "no tokenizer": (remove_key("tokenizer.ggml.model"), "gguf-key", "tokenizer.ggml.model"),
    "unknown tokenizer": (set_key("tokenizer.ggml.model", "bpe"), "gguf-key", "tokenizer.ggml.model"),
    "no merges": (remove_key("tokenizer.ggml.merges"), "gguf-key", "tokenizer.ggml.merges"),
    "too few tokens": (set_key(TOKENS, list_tokens()[:-1]), "vocabulary-size", TOKENS),
    "repeated token": (set_key(TOKENS, ["#", *list_tokens()[1:]]), "gguf-key", TOKENS),
    "rope dimensions": (set_key(".rope.dimension_count", 32), "gguf-key", "llama.rope.dimension_count"),
    "feed-forward length": (set_key(".feed_forward_length", 768), "tensor-shape", "intermediate_size"),
    "too few layers": (remove_tensors("blk.1."), "tensor-missing", "model.layers.1"),
    "too many layers": (set_key(".block_count", 1), "tensor-unexpected", "blk.1"),
    "missing tensor": (remove_tensors("blk.0.ffn_up"), "tensor-missing", "model.layers.0.mlp.up_proj.weight"),
    "extra tensor": (
        lambda file: file.tensors.update(extra=np.ones(8, np.float32)),
        "tensor-unexpected",
        "extra",
    ),
    "transposed": (
        change_tensor("blk.0.ffn_up.weight", np.transpose),
        "tensor-transposed",
        "blk.0.ffn_up.weight",
    ),
    "five axes": (
        change_tensor("output_norm.weight", lambda t: t.reshape(1, 1, 1, 1, -1)),
        "gguf-layout",
        "output_norm.weight",
    ),
    "fp16 norm": (change_tensor("output_norm.weight", np.float16), "gguf-tensor-type", "output_norm.weight"),
}
