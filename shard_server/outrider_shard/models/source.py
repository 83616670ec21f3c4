"""What a tier loads a model from, and onto."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.ops import Ops
from outrider_runtime.config import OutriderConfig
from outrider_shard.device.selection import choose_cache_dtype, choose_dtype
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.models.float16 import check_float16, overflowing_part
from outrider_shard.quantization.scheme import QuantScheme, online_quantization_for, read_scheme
from outrider_shard.weights.files import read_json
from outrider_shard.weights.readers import Checkpoint

# By model_type, for those whose published config.json names no dtype and are not float32.
_UNNAMED_DTYPES: dict[object, str] = {"gpt_oss": "bfloat16", "minimax_m2": "bfloat16"}


@dataclass(frozen=True)
class ModelSource:
    """A model's folder, the settings, and the rank and device that it is loaded for."""

    folder: Path
    raw_config: dict[str, Any]
    config: OutriderConfig
    ranks: ParallelState
    device: torch.device
    fast_paths: FastPaths
    ops: Ops

    @property
    def weights_folder(self) -> Path:
        return self.config.model.weights_cache_override or self.folder

    @property
    def stored_dtype(self) -> str:
        configs = (self.raw_config, self.raw_config.get("text_config") or {})
        found = (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))
        named = next(filter(None, found), None)
        return str(named or _UNNAMED_DTYPES.get(self.raw_config.get("model_type"), "float32"))

    @property
    def first_decoder_ids(self) -> list[int]:
        """The tokens that an encoder-decoder's output starts with."""
        path = self.folder / "generation_config.json"
        given = self.raw_config | (read_json(path) if path.exists() else {})
        starts = (given.get(f"{name}_token_id") for name in ("decoder_start", "bos", "pad"))
        start = next((token_id for token_id in starts if token_id is not None), None)
        return [i for i in (start, given.get("forced_bos_token_id")) if i is not None]

    @property
    def scheme(self) -> QuantScheme | None:
        return read_scheme(self.folder, self.raw_config)

    @property
    def online_quantization(self) -> str | None:
        is_random = self.config.model.load_format == "dummy"
        return online_quantization_for(self.config.model.quantize, self.scheme, is_random=is_random)

    @property
    def quantization(self) -> str:
        """Its name, or "" for none."""
        return self.scheme.name if self.scheme else self.online_quantization or ""

    @property
    def fp8_cache(self) -> torch.dtype | None:
        return choose_cache_dtype(self.config.cache.kv_cache_dtype, self.device)

    def dtype(self, *, uses_our_gemms: bool) -> torch.dtype:
        fast_paths = self.fast_paths if uses_our_gemms else frozenset()
        check_float16(self.config.model.dtype, self.raw_config)
        return self._choose_dtype(self.config.model.dtype, self.stored_dtype, fast_paths)

    def draft_dtype(self, target_dtype: torch.dtype) -> torch.dtype:
        """For a draft model: the type of the model that it drafts for, unless it overflows that."""
        if target_dtype == torch.float16 and overflowing_part(self.raw_config):
            return self._choose_dtype(None, "float16", self.fast_paths)
        return target_dtype

    def _choose_dtype(
        self, requested: str | None, stored: str, fast_paths: FastPaths
    ) -> torch.dtype:
        overflows = overflowing_part(self.raw_config) is not None
        return choose_dtype(requested, stored, self.device, fast_paths, overflows_float16=overflows)

    def checkpoint(
        self, dtype: torch.dtype, optional_files: Sequence[str] = ()
    ) -> Checkpoint | None:
        """None if the weights are to be random."""
        if self.config.model.load_format == "dummy":
            return None
        trusted = self.config.model.trust_remote_code
        return Checkpoint(
            self.weights_folder,
            self.device,
            dtype,
            trusted=trusted,
            config=self.raw_config,
            optional_files=optional_files,
        )
