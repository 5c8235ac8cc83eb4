"""Runs each peer beside ulpgate, with the same threads and inputs, and prints the ratios."""

import argparse
import json
import multiprocessing
import os
import platform
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from unittest import mock

import cuda_rows
import model_rows
import operator_rows
import smollm2_rows
import torch
import ulpgate
import verdict_rows
from measuring import Row

GROUPS = [
    "verdicts",
    "decoding",
    "prompts",
    "smollm2",
    "mobius",
    "linear",
    "pretrained",
    "stages",
    "exact",
    "retries",
    "scan",
    "gate",
]
AVX2_GROUPS = ["avx2-verdicts", "avx2-linear", "avx2-decoding"]
# Each library reads its variable once, so the AVX2 rows get a process of their own.
AVX2_ENVIRONMENT = {
    "ULPGATE_MAX_PATH": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def measure_group(group: str, directory: Path, threads: int) -> list[Row]:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    ulpgate.set_threads(threads)
    measurements = {
        "verdicts": verdict_rows.measure_verdicts(linear_target=2),
        "decoding": model_rows.measure_limite_decoding(directory, target=2.5),
        "prompts": model_rows.measure_limite_prompts(directory, threads),
        "smollm2": smollm2_rows.measure_smollm2(directory, threads),
        "mobius": model_rows.measure_mobius(directory, threads),
        "linear": operator_rows.measure_linear(),
        "pretrained": operator_rows.measure_pretrained(),
        "stages": operator_rows.measure_stages(),
        "exact": operator_rows.measure_exact(),
        "retries": operator_rows.measure_retries(),
        "scan": model_rows.measure_scan(directory),
        "gate": model_rows.measure_gate(threads),
        "cuda": cuda_rows.measure_cuda(directory, threads),
        "avx2-verdicts": verdict_rows.measure_verdicts(linear_target=1.5),
        "avx2-linear": operator_rows.measure_avx2_linear(),
        "avx2-decoding": model_rows.measure_limite_decoding(directory, target=2),
    }
    with torch.inference_mode():
        return list(measurements[group])


def measure_on_avx2(group: str, directory: Path, threads: int) -> list[Row]:
    with mock.patch.dict(os.environ, AVX2_ENVIRONMENT), multiprocessing.get_context("spawn").Pool(1) as pool:
        rows = pool.apply(measure_group, (group, directory, threads))
    return [replace(row, work=f"{row.work}, AVX2") for row in rows]


def format_row(row: Row) -> str:
    ratio = f"{'over ' if row.is_lower_bound else ''}{row.ratio:.2f}x"
    is_missed = row.target is not None and row.ratio < row.target
    status = "" if not is_missed else ", undecided" if row.is_lower_bound else ", missed"
    target = "" if row.target is None else f"{row.target:g}x{status}"
    return f"| {row.work} | {row.peer} | {ratio} | {target} | {row.note} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write rows[], each with work, peer, ratio and target")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--models", type=Path, help="keep the 16 GB of checkpoints in this directory")
    groups = GROUPS + (AVX2_GROUPS if platform.machine() == "x86_64" else [])
    parser.add_argument("--only", nargs="+", choices=[*groups, "cuda"], default=groups)
    args = parser.parse_args()

    cpu = dict(
        line.replace("\t", "").partition(": ")[::2] for line in Path("/proc/cpuinfo").read_text().splitlines()
    )
    has_amx = "amx_bf16" in cpu.get("flags", "")
    machine = f"{cpu.get('model name', 'unknown CPU')}, {args.threads} threads, PyTorch {torch.__version__}"
    if has_amx:
        machine += f", oneDNN limited to {os.environ.get('ONEDNN_MAX_CPU_ISA', 'nothing, so with AMX')}"
    print(f"{machine}\n\n| Work | Peer | Ratio | Target | Measured |\n|---|---|---|---|---|")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for group in args.only:
            measure = measure_on_avx2 if group in AVX2_GROUPS else measure_group
            for row in measure(group, args.models or Path(scratch), args.threads):
                print(format_row(row), flush=True)
                rows.append(asdict(row))
    if args.json:
        args.json.write_text(
            json.dumps({"format_version": 1, "machine": machine, "rows": rows}, indent=2) + "\n"
        )


if __name__ == "__main__":
    main()
