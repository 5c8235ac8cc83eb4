"""The command that pip installs: the native program, which may call back into _hub.py."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = Path(__file__).with_name("ulpgate")
    os.execve(program, ["ulpgate", *sys.argv[1:]], os.environ | {"ULPGATE_PYTHON": sys.executable})


if __name__ == "__main__":
    main()
