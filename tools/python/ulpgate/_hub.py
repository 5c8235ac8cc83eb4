"""Models by their Hugging Face id, and prompts as text."""

import json
import os
import re
import sys
from pathlib import Path

from . import _core
from ._results import PathLike


def locate_model(model: PathLike) -> str:
    """The path itself, unless it is a string "owner/name" and there is no directory "owner"."""
    if not isinstance(model, (str, os.PathLike)):
        raise _core.Error(
            f"the model has type {type(model).__name__}; expected a checkpoint's path or a Hugging Face id"
        )
    is_id = isinstance(model, str) and re.fullmatch(r"\w[\w-]*/\w[\w.-]*", model)
    if not is_id or Path(model).parent.exists():
        return os.fspath(model)
    import huggingface_hub
    from huggingface_hub.errors import HFValidationError

    try:
        # Weights in several formats are the same model, so only the first that it has is fetched.
        for suffix in ("safetensors", "bin", "pth"):
            patterns = ["*.json", "tokenizer.model", f"*.{suffix}"]
            directory = huggingface_hub.snapshot_download(
                str(model), allow_patterns=patterns, ignore_patterns="*/*"
            )
            if any(Path(directory).glob(f"*.{suffix}")):
                break
    except (OSError, HFValidationError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise _core.Error(
            f"{model}: is neither a path nor a model that can be downloaded: {reason}"
        ) from None
    return str(directory)


def tokenize_text(model_path: str, text: str) -> list[int]:
    """With the special tokens that the tokenizer adds, and neither padded nor truncated."""
    import tokenizers

    path = Path(model_path if Path(model_path).is_dir() else Path(model_path).parent, "tokenizer.json")
    try:
        definition = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # it raises nothing narrower
        raise _core.Error(f"{path}: is needed for text, and cannot be read: {error}") from None
    if not text:
        raise _core.Error("text: is empty")
    # Version 1 encodes only once compiled, and Transformers requires an earlier one.
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return [int(token) for token in encoder.encode(text).ids]


def _read_text(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise _core.Error(f"{path}: cannot be read as UTF-8 text: {error}") from None


def serve() -> None:
    """Answers the request of tools/cli/python_services.cpp."""
    service, model, *text_paths = sys.argv[1:]
    try:
        result = locate_model(model) if service == "locate" else tokenize_text(model, _read_text(*text_paths))
    except _core.Error as error:
        print(json.dumps({"error": str(error)}))
    else:
        print(json.dumps({"result": result}))
