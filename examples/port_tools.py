"""What the two ports share: how they report their stages, and their command line."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import ulpgate
from torch import Tensor

Record = Callable[[str, Tensor], Tensor]


def keep_nothing(_name: str, value: Tensor) -> Tensor:
    return value


def run_from_command_line(port: Callable[[Path], Any]) -> None:
    parser = argparse.ArgumentParser(description="Runs the port, and writes its stages as a trace.")
    for name in ("model", "tokens", "trace"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    tokens = torch.tensor(json.loads(args.tokens.read_text()))
    with torch.inference_mode(), ulpgate.Recorder(args.trace, tokens) as record:
        port(args.model)(tokens, record)
