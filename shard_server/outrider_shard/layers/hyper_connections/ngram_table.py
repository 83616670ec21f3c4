"""The table of hashed n-grams. It can be larger than the model, so it stays in host memory."""

import math
from collections.abc import Iterator
from itertools import accumulate, count, islice, takewhile

import torch
from torch import Tensor

from outrider_kernels.ngram_embedding import NGramSpec, NGramTable
from outrider_runtime.errors import StartupError
from outrider_shard.device.memory import host_tensor
from outrider_shard.layers.module import BuildContext, Module, Parameter, needs_restart
from outrider_shard.weights.readers import Checkpoint, Weights

_MAX_RANDOM_ROWS = 1 << 20  # far more than a GPU's L2 cache holds, and quick to fill
_UINT64 = (1 << 64) - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


class HashedNGramTable(Module):
    """Each head has a prime number of rows. Ranks split the rows, so a host has one copy."""

    kernel_args: NGramTable  # once loaded

    def __init__(
        self,
        build: BuildContext,
        spec: NGramSpec,
        head_dim: int,
        *,
        index: int,
        vocab_size: int,
        min_head_rows: int,
        row_multiple: int,
        seed: int,
    ) -> None:
        """`index` counts the model's tables, each of which has other primes and multipliers."""
        sizes = list(islice(_primes(min_head_rows), index * spec.heads, (index + 1) * spec.heads))
        bound, seed = max((2**63 - 1) // vocab_size // 2, 1), seed + 10007 * index
        self._hashing = {
            "layer_multipliers": [
                2 * (_splitmix64(seed + _GOLDEN_GAMMA * (back + 1)) % bound) + 1
                for back in range(spec.max_order)
            ],
            "ngram_heads_vocab_sizes": sizes,
            "ngram_heads_offsets": [0, *accumulate(sizes[:-1])],
        }
        self.hashing = [
            Parameter(build.name(name), len(ints)) for name, ints in self._hashing.items()
        ]
        self.byte_values = Parameter(build.name("ngram_embedding.weight_scale"), 256)
        self._shape = (-(-sum(sizes) // row_multiple) * row_multiple, head_dim)
        self._held = build.ranks.tp_range(self._shape[0])
        self._build, self._name = build, build.name("ngram_embedding")
        self._rows: Tensor | None = None

    def load_weights(self, weights: Weights) -> None:
        for parameter, computed in zip(self.hashing, self._hashing.values(), strict=True):
            is_stored = parameter.name in weights
            ints = weights.read_as_stored(parameter.name) if is_stored else torch.tensor(computed)
            if ints.dtype != torch.int64 or ints.shape != parameter.shape or ints.min() < 0:
                raise StartupError(f"{parameter.name} should have {len(computed)} int64 values")
            parameter.fill(ints.to(weights.device, copy=True))
        if isinstance(weights, Checkpoint):
            rows = self._read(weights)
        else:
            shape = (min(len(self._held), _MAX_RANDOM_ROWS), self._shape[1])
            rows = self._allocate(shape, weights.dtype)
            rows.copy_(weights.read(f"{self._name}.weight", shape))
        hashing = (parameter.data for parameter in self.hashing)
        self.kernel_args = NGramTable(rows, self.byte_values.data, self._held, *hashing)

    def _read(self, weights: Checkpoint) -> Tensor:
        """It is stored whole or in parts, in floating point or in FP8 with one scale."""
        names = (f"{self._name}.shard_{index}.weight" for index in count())
        found = list(takewhile(weights.__contains__, names)) or [f"{self._name}.weight"]
        parts, held = [weights.mapped(name) for name in found], self._held
        stored, total = parts[0].dtype, sum(map(len, parts))
        if {(total, *part.shape[1:]) for part in parts} != {self._shape}:
            raise StartupError(
                f"{self._name} has shape {[total, *parts[0].shape[1:]]}, but config.json implies "
                f"{list(self._shape)}"
            )
        if not stored.is_floating_point or any(part.dtype != stored for part in parts):
            raise StartupError(f"{self._name} must be all in one floating-point type")
        is_fp8 = stored.itemsize == 1
        if is_fp8:
            scale = weights.read_as_stored(self.byte_values.name).float()
            if scale.numel() != 1:
                raise StartupError(f"{self._name} in FP8 must have one scale for the whole table")
            values = torch.arange(256).byte().view(stored).float()
            self.byte_values.fill(values.to(scale.device) * scale.flatten())
        narrowest = min(stored, weights.dtype, key=lambda dtype: dtype.itemsize)
        rows = self._allocate((len(held), self._shape[1]), torch.uint8 if is_fp8 else narrowest)
        for part, end in zip(parts, accumulate(map(len, parts)), strict=True):
            start = end - len(part)
            mine = part[max(held.start - start, 0) : max(held.stop - start, 0)]
            target = rows[max(start - held.start, 0) :][: len(mine)]
            target.copy_(mine.view(torch.uint8) if is_fp8 else mine)
        return rows

    def _allocate(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        if self._rows is None:
            self._rows = host_tensor(shape, dtype, self._build.device, "the n-gram table")
        elif (self._rows.shape, self._rows.dtype) != (shape, dtype):
            raise needs_restart(f"{self._name} has another size or type")
        return self._rows


def _primes(start: int) -> Iterator[int]:
    candidates = count(max(start, 2))
    return (n for n in candidates if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def _splitmix64(state: int) -> int:
    bits = (state + _GOLDEN_GAMMA) & _UINT64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ bits >> shift) * factor & _UINT64
    return bits ^ bits >> 31
