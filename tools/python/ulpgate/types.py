"""The types of `Result.data`, which is the JSON that docs/formats.md describes.

A number that is not finite is None.
"""

from typing import Any, Literal, NotRequired, TypedDict

Outcome = Literal["pass", "fail", "inconclusive"]
Verdict = Literal["exact", "conforming", "wider", "narrower", "plausible", "wrong", "unjudged"]


class DeviceUsage(TypedDict):
    name: str
    cpu_results: int


class ResultData(TypedDict):
    format_version: int
    kind: str
    verdict: Outcome | None
    version: str
    command: str | None
    cpu_paths: list[str]
    device: DeviceUsage | None
    seed: int | None
    inputs: dict[str, str]
    input_digests: dict[str, str]


class Bits(TypedDict):
    format: str
    bits: str
    value: str


class Element(TypedDict):
    index: list[int]
    inputs: list[str]
    exact: float | None
    contract: Bits
    allowed: list[float | None]
    actual: Bits


class Stage(TypedDict):
    name: str
    verdict: Verdict
    basis: Literal["proved", "statistical"]
    cause: str | None
    detail: str | None
    values: int
    bounded: int
    overflowed: int
    non_finite: int
    differing: int
    largest_ulp: float | None
    first_overflow: NotRequired[list[int]]
    cost: NotRequired[float | None]
    missing: NotRequired[list[str]]
    element: NotRequired[Element]


class OperatorData(ResultData):
    """Of `assert_conforms` and `replay`."""

    stages: list[Stage]


class Trial(Stage):
    inputs: str


class KernelData(ResultData):
    """Of `check_kernel`."""

    repeatable: bool
    batch_invariant: bool
    untried: list[str]
    rejections: list[str]
    conditions: list[str]
    smallest_inputs: str | None
    saved_inputs: str | None
    worst: Stage
    trials: list[Trial]


class UnknownName(TypedDict):
    name: str
    nearest: str | None


class Match(TypedDict):
    stage: str
    tensor: str
    layout: str
    distance: float | None


class CheckData(ResultData):
    """Of `check` and `audit`."""

    required: Verdict
    first_wrong_stage: str | None
    dump_next: list[str]
    unexercised: list[str]
    gaps: list[str]
    unknown: list[UnknownName]
    stages: list[Stage]
    matches: NotRequired[list[Match]]
    first_unmatched: NotRequired[Match | None]
    sequence: NotRequired[int]
    names: NotRequired[dict[str, str | None]]


class Finding(TypedDict):
    severity: Literal["error", "warning"]
    rule: str
    tensor: str | None
    file: str
    message: str
    advice: str


class Relation(TypedDict):
    tensor: str
    relation: str
    exponent: int
    relative_error: float | None


class ValidationData(ResultData):
    """Of `validate`."""

    architecture: str | None
    tensors: int
    values_scanned: int
    unchecked: list[str]
    gaps: list[str]
    findings: list[Finding]
    relations: list[Relation]
    forward: dict[str, Any] | None


class DriftData(ResultData):
    """Of `drift`: the fields that both of its reports have. `result[key]` reaches the others."""

    tokens: Any
    prompt_is_seeded: bool
    runs: list[dict[str, Any]]
