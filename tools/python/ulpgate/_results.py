import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from . import _core
from .types import Outcome, ResultData

PathLike = str | os.PathLike[str]
Data_co = TypeVar("Data_co", bound=ResultData, covariant=True)


class Result(Generic[Data_co]):
    """What a check found. It is true if the check passed, and prints as the command line would."""

    def __init__(self, report: Any) -> None:
        self._report = report

    @cached_property
    def data(self) -> Data_co:
        """The result as `--json` writes it. `result[key]` is short for `result.data[key]`."""
        return cast(Data_co, json.loads(self._report.json))

    @property
    def verdict(self) -> Outcome | None:
        """None for a measurement with no criterion."""
        return self.data["verdict"]

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def save(self, path: PathLike) -> None:
        """Writes a page, a summary, JUnit XML or the data, as the path ends in .html, .md, .xml or .json."""
        renderers = {
            ".html": self._report.html,
            ".md": self._report.markdown,
            ".xml": self._report.junit,
            ".json": lambda: self._report.json,
        }
        if Path(path).suffix not in renderers:
            raise _core.Error(f"{path}: must end in .html, .md, .xml or .json")
        _core.write_text(os.fspath(path), renderers[Path(path).suffix]())

    def __getitem__(self, key: str) -> Any:
        return cast(dict[str, Any], self.data)[key]

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return str(self._report.text()).rstrip()


class ConformanceError(AssertionError):
    """A kernel fell short. `result` has the details."""

    def __init__(self, result: Result[Any]) -> None:
        super().__init__(f"\n{result}")
        self.result = result
