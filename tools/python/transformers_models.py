"""Checkpoints that Transformers wrote, for tests."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "Floating-point addition is not associative, so two correct programs can disagree in the last bit. "
    "A tolerance that is wide enough for both of them also lets real faults through, which is why each "
    "stage is compared with its own exact result."
)
SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 96,
    "intermediate_size": 160,
    "vocab_size": 300,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 900.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 5000.0, "factor": 2.5}
CONFIGS = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "rms_norm_eps": 1e-3},
    "llama-biased": {
        "rope_parameters": LINEAR_ROPE,
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "gelu",
    },
    "mistral": {"sliding_window": 9, "head_dim": 24},
    "mistral-no-window": {"sliding_window": None, "tie_word_embeddings": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "attention_bias": True, "tie_word_embeddings": True},
    "gemma2": {
        "head_dim": 24,
        "query_pre_attn_scalar": 10,
        "sliding_window": 8,
        "attn_logit_softcapping": 3.0,
        "final_logit_softcapping": 2.5,
    },
    "gemma2-no-softcap": {"head_dim": 16, "attn_logit_softcapping": None, "final_logit_softcapping": None},
}


def make_checkpoint(name, tmp_path_factory):
    """A directory that Transformers wrote, and a prompt."""
    if name == "pretrained":
        from huggingface_hub import snapshot_download

        directory = snapshot_download(PRETRAINED, allow_patterns=["*config.json", "model.safetensors"])
        return directory, transformers.AutoTokenizer.from_pretrained(PRETRAINED)(
            TEXT, return_tensors="pt"
        ).input_ids
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.split("-")[0], **SIZES, **CONFIGS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Gains and biases start as constants, which would hide a mistake in their use.
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    directory = tmp_path_factory.mktemp(name)
    model.save_pretrained(directory)
    return directory, torch.randint(SIZES["vocab_size"], (1, 48))


def load_model(directory, dtype, attention="eager"):
    return transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=dtype, attn_implementation=attention
    )
