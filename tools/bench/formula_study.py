"""False alarms and faults caught on fused kernels: the formula judge beside the usual tolerances."""

import argparse
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable

import torch
import ulpgate
from fused_kernels import DEVELOPMENT_KINDS, LATER_KINDS, Kind, make_inputs, run_variant
from liger_kernels import LIGER_KINDS
from torch import Tensor

GROUPS = {"development": DEVELOPMENT_KINDS, "later": LATER_KINDS, "Liger": LIGER_KINDS}
RULES = ("ulpgate", "assert_close", "assert_close at 1e-2", "twice PyTorch's largest error")


def get_message(check: Callable[[], object]) -> str:
    """Empty if it passes."""
    try:
        check()
    except AssertionError as error:
        return str(error).strip().splitlines()[0]
    return ""


def study_kind(name: str, kind: Kind, inputs: list[Tensor], counts: dict[str, Counter[str]]) -> None:
    own = kind.reference(*inputs)
    ideal = kind.reference(*(x.float() for x in inputs)).double()
    variants = {f"correct {i}": (variant, "") for i, variant in enumerate(kind.correct)} | kind.faulty
    outputs = {"correct, PyTorch's own": own} | {
        label: run_variant(variant, inputs) for label, (variant, _) in variants.items()
    }
    for label, output in outputs.items():
        is_correct = label.startswith("correct")
        # A fault must move the result by more than the reference's own roundings do.
        if not is_correct and (output - ideal).norm() < 2**0.5 * (own - ideal).norm():
            counts["faults within the rounding noise, left out"]["cases"] += 1
            continue
        message = get_message(lambda output=output: ulpgate.assert_conforms(kind.reference, output, *inputs))  # type: ignore[misc]
        alarms = (
            bool(message),
            not torch.allclose(output, own, *((1.6e-2 if own.dtype == torch.bfloat16 else 1e-3), 1e-5)),
            not torch.allclose(output, own, 1e-2, 1e-2),
            bool((output - ideal).abs().max() > 2 * (own - ideal).abs().max()),
        )
        row = counts["correct" if is_correct else "faulty"]
        row.update(["cases", *(rule for rule, alarm in zip(RULES, alarms, strict=True) if alarm)])
        is_explained = not is_correct and bool(re.search(variants[label][1], message))
        if not is_correct:
            counts["faulty, with a true cause or symptom"].update(["cases", *RULES[:is_explained]])
        if bool(message) if is_correct else not is_explained:
            print(f"{name}, {label}, {own.dtype}: {message or 'passes'}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(9101, 9104))
    parser.add_argument("--only", choices=GROUPS)
    args = parser.parse_args()
    print(f"| Alarms raised | Cases | {' | '.join(RULES)} |\n" + "|---" * (len(RULES) + 2) + "|")
    for group, kinds in GROUPS.items():
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for name, kind in kinds.items() if args.only in (None, group) else ():
            for seed in args.seeds:
                for dtype in (torch.float16,) if kinds is LIGER_KINDS else (torch.bfloat16, torch.float16):
                    study_kind(name, kind, make_inputs(kind, dtype, seed), counts)
        for row, values in counts.items():
            cells = (
                str(values[rule]) if row in ("correct", "faulty") or rule in values else "" for rule in RULES
            )
            print(f"| {group}: {row} | {values['cases']} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
