"""Slices of named tensors, read straight to the device."""

import copy
import pickle
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from outrider_runtime.errors import StartupError
from outrider_runtime.folders import check_not_lfs_pointer
from outrider_shard.weights.deepseek_v4_names import keys_by_module_name
from outrider_shard.weights.files import find_weights, unreadable_weights
from outrider_shard.weights.names import possible_keys

_CHUNK_BYTES = 32 << 20
# Of a Mamba layer's random parameters: decay rates from 1 to 16, and steps from 0.001 to 0.1.
_MAMBA_RANGES = {
    "A_log": (0.0, 2.8),
    "dt_bias": (-6.9, -2.3),
    "dt_proj.bias": (-6.9, -2.3),
    "D": (0.5, 1.5),
    "conv1d.weight": (-0.5, 0.5),
}


class Weights(Protocol):
    """What `load_weights` reads from: a checkpoint, or random weights."""

    device: torch.device
    dtype: torch.dtype

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        """The tensor of this `shape`, cut to `part` along its leading dimensions."""

    def read_as_stored(self, name: str) -> Tensor:
        """Whole, in its own type. It may be mapped from the file, and must not be changed."""


class _Pickled:
    """Reads as `safe_open` does."""

    def __init__(self, path: Path) -> None:
        # Even from a trusted model we build nothing but tensors. Older files cannot be mapped.
        mapped = zipfile.is_zipfile(path)
        self._tensors = dict(torch.load(path, "cpu", weights_only=True, mmap=mapped))

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_slice(self, key: str) -> Tensor:
        tensor: Tensor = self._tensors[key]
        return tensor

    get_tensor = get_slice


class Checkpoint:
    """The tensors of the files that transformers would read."""

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        *,
        trusted: bool = False,
        config: Mapping[str, Any] | None = None,
        optional_files: Sequence[str] = (),
    ) -> None:
        """Those of `optional_files`, in safetensors, that are there are read too."""
        self.device = device
        self.dtype = dtype
        self._folder = folder
        names, index, are_pickled = find_weights(folder, config, trusted=trusted)
        opened = {one: self._open(one, False) for one in optional_files if (folder / one).exists()}
        opened |= {name: self._open(name, are_pickled) for name in names}
        stored = [(key, name) for name, file in opened.items() for key in file.keys()]  # noqa: SIM118
        # An index may leave a tensor out or misplace it. It decides only among several copies.
        self._files = {key: opened[name] for key, name in stored}
        self._files |= {key: opened[name] for key, name in stored if index.get(key) == name}
        self._aliases = keys_by_module_name(self._files)
        self._read: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self._stored_name(name) is not None

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        return self._to_device(self._sliced(name, shape, part), self.dtype)

    def read_stack(self, names: Sequence[str], shape: tuple[int, ...], *part: range) -> Tensor:
        """As `read` of each name, stacked."""
        return self._stack([self._sliced(name, shape, part) for name in names], self.dtype)

    def read_as_stored(self, name: str, *part: range) -> Tensor:
        return self._to_device(self.mapped(name)[_slices(part)])

    def read_stack_as_stored(self, names: Sequence[str], *part: range) -> Tensor:
        tensors = [self.mapped(name) for name in names]
        if len({(tensor.shape, tensor.dtype) for tensor in tensors}) > 1:
            raise StartupError(f"the weights {names[0]} to {names[-1]} differ in shape or type")
        return self._stack([tensor[_slices(part)] for tensor in tensors], tensors[0].dtype)

    def read_rows_as_stored(self, name: str, count: int, rows: range, *part: range) -> Tensor:
        """Of a tensor whose first dimension has the size `count`, or of one number for all."""
        if (tensor := self.mapped(name)).shape in ((), (1,)):
            tensor = tensor.expand(count)
        if tensor.shape[:1] != (count,):
            raise StartupError(
                f"the weight {self._key(name)} has shape {list(tensor.shape)}, but config.json "
                f"implies {count} for its first dimension"
            )
        return self._to_device(tensor[_slices((rows, *part))])

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self.peek(name).shape)

    def dtype_of(self, name: str) -> torch.dtype | None:
        """None if there is no such tensor."""
        return self.peek(name).dtype if name in self else None

    def key(self, name: str) -> str:
        """The name that the files have for it, or would have."""
        return self._stored_name(name) or name

    def names(self) -> list[str]:
        return list(self._files)

    def on_host(self) -> "Checkpoint":
        """The same files. It copies nothing to a device, and has its own `unread_tensors`."""
        other = copy.copy(self)
        other.device, other._read = torch.device("cpu"), set()
        return other

    def as_stored(self) -> dict[str, Tensor]:
        """Every tensor, mapped from its file."""
        tensors = {key: file.get_tensor(key) for key, file in self._files.items()}
        for key, tensor in tensors.items():
            _check_not_quantized(key, tensor)
        return tensors

    def unread_names(self) -> set[str]:
        return self._files.keys() - self._read

    def unread_tensors(self) -> list[str]:
        """Tensors that were not read, though another of their module was: a bias, or a scale."""
        modules = {key.rpartition(".")[0] for key in self._read}
        return [key for key in self.unread_names() if key.rpartition(".")[0] in modules]

    def mapped(self, name: str) -> Tensor:
        """As stored, on the host. It must not be changed."""
        self._read.add(self._key(name))
        return self.peek(name)

    def peek(self, name: str) -> Tensor:
        """As `mapped`, but it does not count as read. Its shape and type cost no I/O."""
        tensor: Tensor = self._files[key := self._key(name)].get_tensor(key)
        return tensor

    def _sliced(self, name: str, shape: tuple[int, ...], part: Sequence[range]) -> Tensor:
        key = self._key(name)
        stored = self._files[key].get_slice(key)
        found = list(stored.shape if isinstance(stored, Tensor) else stored.get_shape())
        if tuple(found) != shape:
            raise StartupError(
                f"the weight {key} has shape {found}, but config.json implies {list(shape)}"
            )
        tensor: Tensor = stored[_slices(part) or slice(None)]
        _check_not_quantized(key, tensor)
        self._read.add(key)
        return tensor

    def _to_device(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """With a `dtype`, always a copy."""
        if self.device.type != "cuda" or tensor.ndim == 0:
            copied = tensor.to(self.device, dtype, copy=dtype is not None)
            return copied.contiguous()
        # Many cores read the next chunk into pinned memory while the last one crosses to the GPU.
        out = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=self.device)
        chunks = tensor.nbytes // _CHUNK_BYTES + 1
        for source, target in zip(tensor.chunk(chunks), out.chunk(chunks), strict=True):
            pinned = torch.empty(source.shape, dtype=source.dtype, pin_memory=True)
            target.copy_(pinned.copy_(source), non_blocking=True)
        return out

    def _stack(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """They are gathered on the host, and cross to a GPU in large chunks."""
        out = torch.empty(len(tensors), *tensors[0].shape, dtype=dtype, device=self.device)
        step = _CHUNK_BYTES // max(out[0].nbytes, 1) + 1
        for start in range(0, len(tensors), step):
            gathered = target = out[start : start + step]
            if out.is_cuda:
                gathered = torch.empty(target.shape, dtype=dtype, pin_memory=True)
            for row, tensor in zip(gathered, tensors[start : start + step], strict=True):
                row.copy_(tensor)
            if out.is_cuda:
                target.copy_(gathered, non_blocking=True)
        return out

    def _key(self, name: str) -> str:
        if (key := self._stored_name(name)) is None:
            raise StartupError(
                f"the weight {name} is missing from {self._folder}{self._hint(name)}"
            )
        return key

    def _hint(self, name: str) -> str:
        packed = (f"{name}_packed", f"{name}_blocks", f"{name.removesuffix('weight')}qweight")
        if found := next(filter(None, map(self._stored_name, packed)), None):
            return f"; it has {found}, for which config.json needs a quantization_config"
        return ""

    def _stored_name(self, name: str) -> str | None:
        found = (key for key in possible_keys(name) if key in self._files)
        return next(found, self._aliases.get(name))

    def _open(self, name: str, is_pickled: bool) -> Any:
        path = self._folder / name
        if not path.exists():
            raise StartupError(f"{self._folder} has no {name}; download it again")
        try:
            return _Pickled(path) if is_pickled else safe_open(path, "pt")
        except pickle.UnpicklingError:  # its message is advice to load it unsafely
            check_not_lfs_pointer(path)
            raise StartupError(f"{path} holds something other than tensors") from None
        except Exception as error:  # a broken pickle raises almost any type
            raise unreadable_weights(path, error) from error


def _slices(part: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in part)


def _check_not_quantized(key: str, tensor: Tensor) -> None:
    is_weight = key.endswith((".weight", "_proj"))
    if is_weight and (tensor.itemsize == 1 or not tensor.is_floating_point()):
        raise StartupError(
            f"the weight {key} is stored as {tensor.dtype}; only a linear layer's own matrix may "
            "be quantized, and config.json must then have a quantization_config"
        )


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
        is_norm = len(shape) == 1 and name.endswith((".weight", "scale", "scalar"))
        tensor = torch.empty(cut, device=self.device, dtype=self.dtype)
        if limits := _MAMBA_RANGES.get(re.split(r"\.(?:mixer|mamba)\.", name)[-1]):
            return tensor.uniform_(*limits, generator=generator)
        return tensor.normal_(1.0 if is_norm else 0.0, 0.02, generator=generator)

    def read_stack(self, names: Sequence[str], shape: tuple[int, ...], *part: range) -> Tensor:
        return self.read(names[0], (len(names), *shape), range(len(names)), *part)

    def read_as_stored(self, name: str) -> Tensor:
        raise KeyError(name)
