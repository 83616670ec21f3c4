"""Runs transformers' code a layer at a time, though it is written as one call."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from queue import SimpleQueue

import torch
from torch import Tensor, nn

from outrider_shard.models.vision.base import Layerwise


class _AbandonedError(Exception):
    """Unwinds a call whose result nobody wants any more."""


class LayerStepper:
    """A call has a thread for its stack, which runs only while the caller waits for it."""

    def __init__(self, layers: Iterable[nn.Module], device: torch.device) -> None:
        self._device, self._of_thread = device, threading.local()
        hooks = [layer.register_forward_hook(self._after_layer) for layer in layers]
        self._layer_count = len(hooks)

    def run(self, call: Callable[[], Tensor]) -> Layerwise:
        """Yields once for each layer, also if `call` skips some or runs them twice."""
        has_paused: SimpleQueue[bool] = SimpleQueue()  # False: it has ended
        may_go_on: SimpleQueue[bool] = SimpleQueue()
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

        def pause() -> None:
            has_paused.put(True)
            if not may_go_on.get():
                raise _AbandonedError

        def work() -> None:
            self._of_thread.pause = pause
            try:
                with torch.inference_mode(), torch.cuda.stream(stream) if stream else nullcontext():
                    result.set_result(call())
            except Exception as error:
                result.set_exception(error)
            has_paused.put(False)

        result: Future[Tensor] = Future()
        threading.Thread(target=work, name="tower", daemon=True).start()
        yields_left = self._layer_count
        try:
            while has_paused.get():
                if yields_left:
                    yields_left -= 1
                    yield
                may_go_on.put(True)
        except GeneratorExit:
            may_go_on.put(False)
            raise
        features = result.result()
        yield from [None] * yields_left
        return features

    def _after_layer(self, *_: object) -> None:
        if pause := getattr(self._of_thread, "pause", None):
            pause()
