"""Gives each of a shard's threads the shard's device.

CUDA's current device belongs to a thread, and starts as GPU 0. Even waiting on an event there
creates a context on that GPU, which takes hundreds of MiB from the shard that owns it.
"""

import sys
import threading

import torch


def set_device_in_threads(device: torch.device) -> None:
    """For the calling thread and every later one, whoever starts it: gRPC, an executor or we."""
    set_device = torch.get_device_module(device).set_device

    def on_first_call(*_: object) -> None:
        sys.setprofile(None)
        set_device(device)

    set_device(device)
    threading.setprofile(on_first_call)  # which a new thread installs before it runs its target
