"""SmolLM2-135M beside Transformers and llama.cpp, all in bf16."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from measuring import PRETRAINED, Row, time_interleaved
from model_rows import ModelBenchmark, time_llama
from torch import Tensor

PROMPT_LENGTH = 512


class TransformersPort:
    """Call it with the next tokens of one sequence; it returns their logits."""

    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.bfloat16)
        self.reset()

    def reset(self) -> None:
        self.cache = None

    def __call__(self, tokens: Tensor) -> Tensor:
        output = self.model(tokens[None], cache=self.cache, use_cache=True)
        self.cache = output.cache
        logits: Tensor = output.logits
        return logits


def make_rate_row(work: str, peer: str, ulpgate_time: float, peer_time: float, target: float) -> Row:
    note = f"{1 / ulpgate_time:.0f} against {1 / peer_time:.0f} tokens/s"
    return Row(work, peer, peer_time / ulpgate_time, target, note)


def measure_smollm2(directory: Path, threads: int) -> Iterator[Row]:
    from decoder_exports import convert_decoder
    from gguf import GGMLQuantizationType
    from huggingface_hub import snapshot_download

    path = Path(snapshot_download(PRETRAINED, allow_patterns=["*.json", "model.safetensors"]))
    benchmark = ModelBenchmark(path, TransformersPort())
    decoding, prompt = "SmolLM2-135M, decoding after 512 tokens", "SmolLM2-135M, 512-token prompt"

    def time_step() -> float:
        return benchmark.time_ulpgate_step(PROMPT_LENGTH)

    times = time_interleaved(time_step, lambda: benchmark.time_peer_step(PROMPT_LENGTH), rounds=3)
    yield make_rate_row(decoding, "Transformers bf16", times[0], times[1], 3)
    yield benchmark.make_prompt_row(prompt, "Transformers bf16", PROMPT_LENGTH, 1.5, rounds=3)

    llama = shutil.which("llama-bench")
    if not llama:
        print("llama-bench is not on the PATH, so llama.cpp is not measured")
        return
    file = convert_decoder(path)
    file.quantize(GGMLQuantizationType.BF16)
    exported = file.write(directory / "smollm2.gguf")
    times = time_interleaved(
        time_step, lambda: time_llama(llama, exported, threads, depth=PROMPT_LENGTH), rounds=3
    )
    yield make_rate_row(decoding, "llama.cpp BF16", times[0], times[1], 1)
    times = time_interleaved(
        lambda: benchmark.time_ulpgate_prompt(PROMPT_LENGTH) / PROMPT_LENGTH,
        lambda: time_llama(llama, exported, threads, PROMPT_LENGTH),
        rounds=3,
    )
    yield make_rate_row(prompt, "llama.cpp BF16, with the last token's logits alone", times[0], times[1], 1)
