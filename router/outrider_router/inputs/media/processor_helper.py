"""Runs a model's processor in a process of its own, where it may import torch."""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from outrider_runtime.model_processor import ModelProcessor, Picture

_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


class ProcessorHelper:
    """As `ModelProcessor`, a picture at a time. The process ends when its input is closed."""

    def __init__(self, folder: Path) -> None:
        self._command = (sys.executable, "-P", "-m", __name__, str(folder))
        self._lock = threading.Lock()
        self._start()

    def picture(self, image: Image.Image, is_alone: bool) -> Picture:
        return self._call("picture", image, is_alone)

    def blank(self, height: int, width: int, is_alone: bool) -> Picture:
        return self._call("blank", height, width, is_alone)

    def _start(self) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, env=os.environ | _ENVIRONMENT
        )
        self._stop = weakref.finalize(self, _stop, self._process)

    def _call(self, *message: Any) -> Picture:
        with self._lock:
            try:
                answer = self._exchange(message)
            except (OSError, EOFError, pickle.UnpicklingError):  # it has died
                self._stop()
                self._start()
                answer = self._exchange(message)
        if isinstance(answer, str):
            raise ValueError(answer)
        return answer

    def _exchange(self, message: tuple[Any, ...]) -> Picture | str:
        assert self._process.stdin and self._process.stdout
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()
        answer: Picture | str = pickle.load(self._process.stdout)
        return answer


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


def _serve(folder: Path) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries may print
    processor = ModelProcessor(folder)
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            method, *arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = getattr(processor, method)(*arguments)
            except Exception as error:  # transformers raises many types
                answer = str(error)
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
