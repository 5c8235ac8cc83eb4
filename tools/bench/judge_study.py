"""False alarms and faults caught on linear maps: the judge beside the usual tolerances."""

import argparse
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import torch
import ulpgate
from safetensors.torch import load_file
from torch import Tensor

PROGRAM = Path(__file__).resolve().parents[2] / "build" / "judge_cases"


def collect_alarms(output: Tensor, x: Tensor, weight: Tensor) -> dict[str, bool]:
    exact = x.double() @ weight.double().T
    pytorch = torch.nn.functional.linear(x, weight)
    raised = {}
    for name, check in (
        ("ulpgate", lambda: ulpgate.assert_conforms("linear", output, x, weight)),
        ("assert_close, against PyTorch", lambda: torch.testing.assert_close(output, pytorch)),
    ):
        try:
            check()
            raised[name] = False
        except AssertionError:
            raised[name] = True
    raised["twice PyTorch's largest error"] = bool(
        (output - exact).abs().max() > 2 * (pytorch - exact).abs().max()
    )
    raised["normalized MSE of 5e-4"] = bool((output - exact).square().sum() > 5e-4 * exact.square().sum())
    return raised


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(9101, 9106))
    totals: Counter[str] = Counter()
    raised: dict[str, Counter[str]] = {}
    for seed in parser.parse_args().seeds:
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run([PROGRAM, str(seed), Path(directory) / "cases"], check=True)
            tensors = load_file(Path(directory) / "cases")
        for name, output in tensors.items():
            case, kind, *variant = name.split("/")
            if not variant:
                continue
            # A fault that these inputs leave without effect is no fault to be found.
            conforming_outputs = [tensors[f"{case}/conforming/{order}"] for order in ("eigen", "sequential")]
            if kind == "faulty" and any(torch.equal(output, other) for other in conforming_outputs):
                continue
            rows = ["conforming"] if kind == "conforming" else ["faulty", variant[0]]
            totals.update(rows)
            for test, alarm in collect_alarms(
                output, tensors[f"{case}/x"], tensors[f"{case}/weight"]
            ).items():
                raised.setdefault(test, Counter()).update(rows if alarm else [])
    print(f"| Alarms raised | Cases | {' | '.join(raised)} |\n" + "|---" * (len(raised) + 2) + "|")
    for row in sorted(totals, key=lambda row: (row != "conforming", row != "faulty", row)):
        print(f"| {row} | {totals[row]} | {' | '.join(str(counts[row]) for counts in raised.values())} |")


if __name__ == "__main__":
    main()
