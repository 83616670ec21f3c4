"""A supervised process's end of `child.py`: its arguments come as JSON, and its error goes so."""

import json
import sys
from collections.abc import Callable
from typing import TypeVar

from outrider_runtime.config import from_json
from outrider_runtime.errors import StartupError
from outrider_runtime.supervision.heartbeat import is_supervised

Args = TypeVar("Args")

ERROR_PREFIX = '{"startup_error":'


def run_supervised(main: Callable[[Args], object], args_type: type[Args]) -> None:
    """Calls `main` with the first line of standard input."""
    args = from_json(read_input_line(), args_type)
    try:
        main(args)
    except StartupError as error:
        report_error(error)
        sys.exit(1)


def read_input_line() -> bytes:
    """Unbuffered, since more may follow for another reader."""
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
        return stdin.readline()


def report_error(error: StartupError) -> None:
    """Says why this process is about to exit: to its supervisor, or else to the operator."""
    causes = (one for one in (error, error.__cause__) if isinstance(one, StartupError))
    max_shards = next((one.max_shards for one in causes if one.max_shards), None)
    record = json.dumps({"startup_error": error.message, "max_shards": max_shards})
    sys.stderr.write(f"{record if is_supervised() else f'Error: {error.message}'}\n")
    sys.stderr.flush()
