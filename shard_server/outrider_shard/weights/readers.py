"""Slices of named tensors, read straight to the device."""

import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from outrider_shard.errors import StartupError
from outrider_shard.weights.files import SINGLE_FILE, read_index

_PIECE_BYTES = 32 << 20


class Weights(Protocol):
    device: torch.device
    dtype: torch.dtype

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        """The tensor of this `shape`, cut to `part` along its leading dimensions."""


class Checkpoint:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._folder = folder
        index = read_index(folder)
        if index is None:
            file = self._open(SINGLE_FILE)
            self._files = dict.fromkeys(file.keys(), file)
        else:
            opened = {name: self._open(name) for name in sorted(set(index.values()))}
            held = {name: set(file.keys()) for name, file in opened.items()}
            self._files = {key: opened[name] for key, name in index.items() if key in held[name]}

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) is not None

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        key = self._stored_name(name)
        if key is None:
            raise StartupError(f"the weight {name} is missing from {self._folder}")
        stored = self._files[key].get_slice(key)
        if tuple(stored.get_shape()) != shape:
            raise StartupError(
                f"the weight {key} has shape {stored.get_shape()}, "
                f"but config.json implies {list(shape)}"
            )
        tensor: Tensor = stored[tuple(slice(span.start, span.stop) for span in part) or slice(None)]
        if self.device.type != "cuda":
            return tensor.to(self.device, self.dtype, copy=True).contiguous()
        # Many cores read the next piece into pinned memory while the last one crosses to the GPU.
        out = torch.empty(tensor.shape, dtype=self.dtype, device=self.device)
        pieces = tensor.nbytes // _PIECE_BYTES + 1
        for source, target in zip(tensor.chunk(pieces), out.chunk(pieces), strict=True):
            pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
            target.copy_(pinned.copy_(source), non_blocking=True)
        return out

    def _stored_name(self, name: str) -> str | None:
        # A checkpoint saved from the base model, as gpt2's was, lacks the outer prefix.
        bare = name.removeprefix("model.").removeprefix("transformer.")
        return next((key for key in (name, bare) if key in self._files), None)

    def _open(self, name: str) -> Any:
        path = self._folder / name
        if not path.exists():
            raise StartupError(f"{self._folder} has no {name}; only safetensors weights load")
        try:
            return safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error


class RandomWeights:
    """Seeded weights of a trained model's magnitude. Zeros would flatter a benchmark."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        cut = (*map(len, part), *shape[len(part) :])
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(f"{name}{part}".encode()))
        is_norm = len(shape) == 1 and name.endswith(".weight")
        tensor = torch.empty(cut, device=self.device, dtype=self.dtype)
        return tensor.normal_(1.0 if is_norm else 0.0, 0.02, generator=generator)
