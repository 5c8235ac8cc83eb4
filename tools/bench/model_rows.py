"""Whole models beside the PyTorch ports and llama.cpp, on `synth` checkpoints."""

import json
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ulpgate
from limite_port import Limite
from measuring import (
    BUILD,
    PEER_TIMEOUT_SECONDS,
    Row,
    measure_seconds,
    measure_until_timeout,
    time_functions,
    time_interleaved,
)
from rwkv6_port import Rwkv6
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

DECODED = 16


def make_checkpoint(directory: Path, preset: str, *options: str) -> Path:
    if not (directory / preset).exists():
        subprocess.run(
            [BUILD / "ulpgate", "synth", preset, *options, "-o", directory / preset],
            check=True,
            stdout=subprocess.DEVNULL,
        )
    return directory / preset


class Fp32Products(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """For a prefill that is not timed: without the bf16 instruction, PyTorch's bf16 products take minutes."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.nn.functional.linear:
            return function(*args, **(kwargs or {}))
        return function(*(None if tensor is None else tensor.float() for tensor in args)).to(args[0].dtype)


class ModelBenchmark:
    """ulpgate and a port on one checkpoint, each with its weights prepared. Both compute all the logits."""

    def __init__(self, path: Path, port: Any, device: str = "cpu") -> None:
        self.model = ulpgate.Model(path, as_torch=True, device=device)
        self.port = port
        self.tokens = torch.randint(32768, (4096 + DECODED,), generator=torch.Generator().manual_seed(0))
        self.time_ulpgate_prompt(8)
        self.time_peer_prompt(8)

    def time_ulpgate_prompt(self, length: int) -> float:
        return measure_seconds(lambda: self.model.stream(self.tokens[:length], lambda *_: None, "logits"))

    def time_peer_prompt(self, length: int) -> float:
        self.port.reset()
        return measure_until_timeout(lambda: self.port(self.tokens[:length]))

    def time_ulpgate_step(self, after: int) -> float:
        moments: list[float] = []
        self.model.stream(
            self.tokens[: after + DECODED],
            lambda *_: moments.append(time.perf_counter()),
            "logits",
            prompt=after,
        )
        return float(np.median(np.diff(moments)[-DECODED:]))

    def time_peer_step(self, after: int) -> float:
        def step(token: Tensor) -> float:
            return measure_seconds(lambda: self.port(token))

        self.port.reset()
        with Fp32Products():
            self.port(self.tokens[:after])
        return statistics.median(map(step, self.tokens[after : after + DECODED, None]))

    def make_prompt_row(self, work: str, peer: str, length: int, target: float, rounds: int) -> Row:
        ulpgate_time, peer_time = time_interleaved(
            lambda: self.time_ulpgate_prompt(length), lambda: self.time_peer_prompt(length), rounds=rounds
        )
        was_stopped = peer_time == PEER_TIMEOUT_SECONDS
        return Row(
            work,
            peer,
            peer_time / ulpgate_time,
            target,
            f"{length / ulpgate_time:.0f} against {'under ' * was_stopped}{length / peer_time:.0f} tokens/s",
            is_lower_bound=was_stopped,
        )


def make_decoding_row(
    work: str, peer: str, ulpgate_time: float, peer_time: float, target: float, path: Path
) -> Row:
    with safe_open(path / "model.safetensors", "pt") as file:
        names = [
            name
            for name in file.keys()  # noqa: SIM118
            if name not in ("rwkv.embeddings.weight", "model.value_embeds.weight")
        ]
        read = 2 * sum(int(np.prod(file.get_slice(name).get_shape())) for name in names)
    block = torch.ones(2**29, dtype=torch.int32)
    (plain,) = time_functions(block.max)
    note = (
        f"{1 / ulpgate_time:.1f} against {1 / peer_time:.1f} tokens/s; "
        f"{read / ulpgate_time / 1e9:.0f} GB/s of 16-bit weights, "
        f"where a plain read gets {2**31 / plain / 1e9:.0f}"
    )
    return Row(work, peer, peer_time / ulpgate_time, target, note)


def measure_limite_decoding(directory: Path, target: float) -> Iterator[Row]:
    path = make_checkpoint(directory, "limite-1b")
    benchmark = ModelBenchmark(path, Limite(path))
    ulpgate_time, peer_time = time_interleaved(
        lambda: benchmark.time_ulpgate_step(512), lambda: benchmark.time_peer_step(512), rounds=5
    )
    yield make_decoding_row(
        "Limite 1B, decoding after 512 tokens", "PyTorch bf16", ulpgate_time, peer_time, target, path
    )


def measure_limite_prompts(directory: Path, threads: int) -> Iterator[Row]:
    path = make_checkpoint(directory, "limite-1b")
    benchmark = ModelBenchmark(path, Limite(path))
    yield benchmark.make_prompt_row("Limite 1B, 512-token prompt", "PyTorch bf16", 512, 1.5, rounds=5)
    yield benchmark.make_prompt_row("Limite 1B, 4,096-token prompt", "PyTorch bf16", 4096, 1, rounds=1)

    def on_threads(count: int) -> float:
        ulpgate.set_threads(count)
        return benchmark.time_ulpgate_prompt(512)

    one, two = time_interleaved(lambda: on_threads(1), lambda: on_threads(2), rounds=7)
    ulpgate.set_threads(threads)
    yield Row("Limite 1B, 512-token prompt, two threads", "ulpgate on one thread", one / two, 1.8, "")


def write_gguf(source: Path, path: Path) -> None:
    import gguf

    config, tensors = (
        json.loads((source / "config.json").read_text()),
        load_file(source / "model.safetensors"),
    )
    layers = config["num_hidden_layers"]
    writer = gguf.GGUFWriter(path, "rwkv6", use_temp_file=True)
    sizes = {
        "context_length": 2**20,
        "embedding_length": 5120,
        "block_count": layers,
        "feed_forward_length": 17920,
        "vocab_size": 65536,
        "attention.head_count": 0,
        "rescale_every_n_layers": 6,
        "wkv.head_size": 64,
        "time_mix_extra_dim": 32,
        "time_decay_extra_dim": 64,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"rwkv6.{key}", size)
    writer.add_layer_norm_eps(1e-5)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.RWKV6, layers)
    for i in range(layers):
        block = f"rwkv.blocks.{i}."
        writer.add_tensor(
            f"blk.{i}.time_mix_lerp_fused.weight",
            torch.stack([tensors.pop(f"{block}attention.time_maa_{mix}") for mix in "wkvrg"]).float().numpy(),
        )
        for name in ("attention.output.weight", "feed_forward.value.weight"):
            tensors[block + name] = tensors[block + name] / 2 ** (i // 6)
    for name, tensor in tensors.items():
        peer_time = names.get_name(name, try_suffixes=(".weight", ".bias"))
        laid_out = tensor.mT if name.endswith(("w1", "w2")) else tensor.squeeze()
        values = laid_out.half() if laid_out.numel() > 10**6 else laid_out.float()
        writer.add_tensor(
            peer_time if peer_time.endswith((".weight", ".bias")) else peer_time + ".weight",
            values.contiguous().numpy(),
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama(program: str, path: Path, threads: int, prompt_length: int = 0, depth: int = 0) -> float:
    """Seconds for each token of a prompt, or with none for each token decoded after `depth` others."""
    options = {
        "-m": path.resolve(),
        "-p": prompt_length,
        "-n": 0 if prompt_length else DECODED,
        "-d": depth,
        "-r": 2,
        "-t": threads,
        "-o": "json",
    }
    command = [program, *(str(part) for option in options.items() for part in option)]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return 1 / float(max(json.loads(output)[0]["samples_ts"]))


def measure_mobius(directory: Path, threads: int) -> Iterator[Row]:
    path = make_checkpoint(directory, "mobius-12b", "--layers", "8")
    llama, exported = shutil.which("llama-bench"), directory / "mobius.gguf"
    if llama and not exported.exists():
        write_gguf(path, exported)
    benchmark = ModelBenchmark(path, Rwkv6(path))
    yield benchmark.make_prompt_row(
        "Mobius, 8 layers, fp16, 256-token prompt", "PyTorch fp16", 256, 3, rounds=3
    )
    work = "Mobius, 8 layers, fp16, decoding"
    ulpgate_time, peer_time = time_interleaved(
        lambda: benchmark.time_ulpgate_step(4), lambda: benchmark.time_peer_step(4), rounds=3
    )
    yield make_decoding_row(work, "PyTorch fp16", ulpgate_time, peer_time, 1.2, path)
    del benchmark.port
    if llama:
        ulpgate_time, peer_time = time_interleaved(
            lambda: benchmark.time_ulpgate_step(4),
            lambda: time_llama(llama, exported, threads),
            rounds=3,
        )
        yield make_decoding_row(work, "llama.cpp F16", ulpgate_time, peer_time, 1, path)
    else:
        print("llama-bench is not on the PATH, so llama.cpp is not measured")


def measure_scan(directory: Path) -> Iterator[Row]:
    """`validate`, start-up included, on a file in the page cache."""
    path = make_checkpoint(directory, "limite-1b")
    buffer = bytearray(1 << 20)

    def read() -> None:
        with (path / "model.safetensors").open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    ulpgate_time, plain, library = time_functions(
        lambda: subprocess.run(
            [BUILD / "ulpgate", "validate", path, "--skip-forward"], check=True, stdout=subprocess.DEVNULL
        ),
        read,
        lambda: all(tensor.isfinite().all() for tensor in load_file(path / "model.safetensors").values()),
        rounds=5,
    )
    yield Row(
        "validate's scan of Limite 1B",
        "reading the file",
        plain / ulpgate_time,
        0.7,
        f"{ulpgate_time:.2f} against {plain:.2f} s",
    )
    yield Row(
        "validate's scan of Limite 1B",
        "safetensors and isfinite",
        library / ulpgate_time,
        2,
        f"{ulpgate_time:.2f} against {library:.2f} s",
    )


def measure_gate(threads: int) -> Iterator[Row]:
    released = BUILD / "released" / "build" / "ulpgate"  # `./dev bench` builds it

    def time_gate(program: Path) -> float:
        command = [str(program), "gate", "--threads", str(threads)]
        return measure_seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

    current_time, released_time = time_interleaved(
        lambda: time_gate(BUILD / "ulpgate"), lambda: time_gate(released), rounds=3
    )
    note = f"{current_time:.1f} against {released_time:.1f} s"
    yield Row("the default gate", "itself at 892e5f8", released_time / current_time, 1, note)
