"""From a model folder to a decoder on its device, with an attention back end."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig

from outrider_kernels.attention import Backend, Geometry, UnavailableError, choose_backend
from outrider_kernels.cpu import choose_instructions
from outrider_kernels.fast_paths import OF_GPU, FastPath, FastPaths, choose_fast_paths
from outrider_kernels.ops import ops_for
from outrider_shard.device import choose_dtype
from outrider_shard.errors import StartupError
from outrider_shard.layers.context import PAGE_TOKENS, Loader
from outrider_shard.layers.rotary import rotary_table
from outrider_shard.models.decoder import Decoder
from outrider_shard.models.families import family_of
from outrider_shard.models.spec import DecoderSpec
from outrider_shard.models.vocabulary import check_same_vocabulary
from outrider_shard.options import DEFAULT_GRAPH_ROWS, Settings
from outrider_shard.phases import phase
from outrider_shard.ranks import Ranks
from outrider_shard.weights.files import fingerprint, read_json
from outrider_shard.weights.readers import Checkpoint, RandomWeights, Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    spec: DecoderSpec
    decoder: Decoder
    backend: Backend
    ranks: Ranks
    device: torch.device
    dtype: torch.dtype
    fingerprint: str = ""  # of the checkpoint
    draft_tokens: int = 0  # the most in a pass
    draft: "Model | None" = None  # without one, drafts come from n-grams

    def cache_shapes(self, pages: int) -> list[tuple[int, ...]]:
        return [layer.attention.cache_shape(pages, PAGE_TOKENS) for layer in self.decoder.layers]


class _Source(NamedTuple):
    weights_folder: Path
    config: Any
    spec: DecoderSpec


def load_model(folder: Path, settings: Settings, ranks: Ranks, device: torch.device) -> Model:
    with phase("reading the config"):
        config, spec = _read_config(folder)
        source = _Source(settings.weights_cache_override or folder, config, spec)
        draft = _draft_source(folder, spec, settings)
    fast_paths = _fast_paths(settings, ranks, device)
    stored = config.to_dict().get("dtype") or "float32"
    dtype = choose_dtype(settings.dtype, stored, device, fast_paths)
    if settings.dtype is None and stored == "float32" and dtype != torch.float32:
        log.info("the checkpoint is rounded to %s for speed; --dtype float32 keeps it exact", dtype)
    ranks = replace(ranks, sums_in_order=settings.deterministic)
    model = _load(source, settings, ranks, device, dtype, fast_paths)
    if draft is not None:
        with _about_the_draft():
            settings = replace(settings, deterministic=False)  # its guesses change no output
            model = replace(model, draft=_load(draft, settings, ranks, device, dtype, fast_paths))
    if settings.draft_tokens:
        origin = "n-grams" if draft is None else "the draft model"
        log.info("speculation: up to %d tokens a pass, from %s", settings.draft_tokens, origin)
    return replace(model, draft_tokens=settings.draft_tokens)


def pages_for(token_count: int) -> int:
    return -(-token_count // PAGE_TOKENS)


def _draft_source(target_folder: Path, target: DecoderSpec, settings: Settings) -> _Source | None:
    if not (settings.draft_model and settings.draft_tokens):
        return None
    with _about_the_draft():
        folder = Path(settings.draft_model)
        config, spec = _read_config(folder)
        check_same_vocabulary(folder, target_folder)
        if spec.max_positions < target.max_positions:
            if spec.names.position_embedding:
                raise StartupError(
                    f"it has fewer positions than the model's {target.max_positions}"
                )
            spec = replace(spec, max_positions=target.max_positions)  # it only guesses worse there
    return _Source(folder, config, spec)


@contextmanager
def _about_the_draft() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"--draft-model: {error.message}") from error


def _load(
    described: _Source,
    settings: Settings,
    ranks: Ranks,
    device: torch.device,
    dtype: torch.dtype,
    fast_paths: FastPaths,
) -> Model:
    source, config, spec = described
    log.info("loading %s on %s in %s", config.model_type, device, dtype)
    weights: Weights
    if settings.load_format == "dummy":
        weights = RandomWeights(device, dtype)
    else:
        weights = Checkpoint(source, device, dtype, trusted=settings.trust_remote_code)
    if f"{spec.names.layers}.{spec.layer_count}.{spec.names.mlp_norm}.weight" in weights:
        log.warning("the checkpoint has more layers than the %d in config.json", spec.layer_count)
    table = None if spec.names.position_embedding else rotary_table(config, spec, device)
    ops = ops_for(device, fast_paths, invariant=settings.deterministic)
    try:
        with phase("loading the weights"):
            decoder = Decoder(Loader(spec, weights, ranks, ops), table)
    except torch.OutOfMemoryError:
        raise StartupError(f"the weights do not fit on {device}; raise --num-shard") from None

    heads = decoder.layers[0].attention.heads
    geometry = Geometry(
        query_heads=len(heads.query),
        kv_heads=len(heads.kv),
        head_dim=spec.head_dim,
        page_tokens=PAGE_TOKENS,
        max_row_pages=pages_for(spec.max_positions),
        scale=spec.attention_scale or spec.head_dim**-0.5,
        dtype=dtype,
        device=device,
        invariant=settings.deterministic,
    )
    if device.type == "cuda":
        log.info("preparing attention; a first start compiles kernels, which takes minutes")
    try:
        with phase("preparing attention"):
            backend, reason = choose_backend(geometry, settings.attention, fast_paths)
    except UnavailableError as error:
        raise StartupError(f"cannot use ATTENTION={settings.attention}: {error}") from error
    log.info("attention: %s (%s)", backend.name, reason)
    if device.type == "cuda":
        on = backend.fast_paths
        log.info("fast paths: %s; off: %s", _listed(on), _listed(OF_GPU - on))
    return Model(spec, decoder, backend, ranks, device, dtype, fingerprint(source))


def _fast_paths(settings: Settings, ranks: Ranks, device: torch.device) -> FastPaths:
    if device.type != "cuda":
        return _cpu_fast_paths(settings)
    capability = torch.cuda.get_device_capability(device)
    disabled = set(settings.disable_fast_paths)
    if not (ranks.supports_graphs and any(settings.cuda_graphs or DEFAULT_GRAPH_ROWS)):
        disabled.add(FastPath.PROMPT_GRAPHS)
    return choose_fast_paths(capability, ranks.size, disabled)


def _cpu_fast_paths(settings: Settings) -> FastPaths:
    best, reason = choose_instructions(settings.disable_fast_paths)
    threads = torch.get_num_threads()
    if best is None and settings.deterministic:
        raise StartupError(f"--deterministic needs the CPU kernels, but {reason}")
    if best is None:
        log.warning(
            "CPU kernels: none (%s), so the slower PyTorch path serves; threads: %d",
            reason,
            threads,
        )
        return frozenset()
    log.info("CPU kernels: %s (%s); threads: %d", best, reason, threads)
    return frozenset({best})


def _listed(paths: Iterable[FastPath]) -> str:
    return ", ".join(sorted(paths)) or "none"


def _read_config(folder: Path) -> tuple[Any, DecoderSpec]:
    family = family_of(read_json(folder / "config.json"))
    try:
        # transformers fills in the family's defaults, and translates older spellings.
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return config, family(config)
    except StartupError:
        raise
    except Exception as error:  # its validators raise many types
        raise StartupError(f"config.json is not valid: {error}") from error
