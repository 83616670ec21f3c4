"""The entry point of a standby: a process that prepares to replace another, and then waits.

Standard input brings the module to run, then that module's arguments, and at last the process's
name, which tells it to take over. Until then `ps` shows neither the module nor the name, so that
nobody takes a standby for the process that it will replace.
"""

import ctypes
import json
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path

from outrider_runtime.supervision.supervised import read_input_line

MODULE = "outrider_runtime.supervision.standby"
PLACEHOLDER = "waiting to replace a process"  # its length is the room for the real name
_ARGUMENTS_FIELD = 48  # of /proc/PID/stat, where they start; the next field has their end


def is_standby() -> bool:
    """Whether this process was started as one."""
    return sys.orig_argv[-2:] == [MODULE, PLACEHOLDER]


def wait_until_needed() -> None:
    """Afterwards `ps` shows this process as if it had been started in the usual way."""
    if not (line := read_input_line()):
        os._exit(0)  # the supervisor is gone
    with suppress(OSError):  # only Linux has /proc
        _set_command_line([*sys.orig_argv[:-2], *json.loads(line)])


def _set_command_line(words: list[str]) -> None:
    """Overwrites the kernel's copy of the arguments. Python has its own."""
    from_third_field = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, from_third_field[_ARGUMENTS_FIELD - 3 :][:2])
    if end > start > 0:  # a sandbox may hide them
        text = b"\0".join(map(os.fsencode, words))[: end - start - 1]
        ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


if __name__ == "__main__":
    runpy.run_module(json.loads(read_input_line()), run_name="__main__", alter_sys=True)
