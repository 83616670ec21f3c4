"""The shard's settings. The launcher offers them too, so this imports no torch."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import click

from outrider_kernels.fast_paths import FastPath
from outrider_shard.lora.sources import LoRASource, parse_adapters, parse_places
from outrider_shard.quantization.scheme import ROUNDINGS, STORED_ONLY

DEFAULT_GRAPH_ROWS = (1, 2, 4, *range(8, 257, 8))
MOST_DRAFT_TOKENS = 15  # a graph's padding has a single page for its token and its drafts
_DRAFT_MODEL_TOKENS = 4


class Tier(StrEnum):
    NATIVE = "native"
    PAGED = "transformers-paged"
    PLAIN = "transformers"


@dataclass(frozen=True)
class Settings:
    dtype: str | None = None
    load_format: str = "safetensors"
    weights_cache_override: Path | None = None
    attention: str | None = None
    cuda_graphs: tuple[int, ...] | None = None
    cuda_memory_fraction: float = 1.0
    disable_fast_paths: tuple[FastPath, ...] = ()
    collectives: str | None = None
    profile_dir: Path | None = None
    step_timeout: int | None = None
    trust_remote_code: bool = False
    speculate: int | None = None
    draft_model: str | None = None
    deterministic: bool = False
    model_tier: str | None = None
    rope_scaling: str | None = None
    rope_factor: float | None = None
    quantize: str | None = None
    kv_cache_dtype: str | None = None
    lora_adapters: tuple[LoRASource, ...] = ()
    runtime_adapters: tuple[str, ...] = ()
    lora_slots: int = 8
    max_lora_rank: int = 32
    host_cache_gib: float = 0
    is_restart: bool = False

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora_adapters or self.runtime_adapters)

    @property
    def draft_tokens(self) -> int:
        usual = _DRAFT_MODEL_TOKENS if self.draft_model else 0
        return usual if self.speculate is None else self.speculate


def _parse_sizes(text: str | tuple[int, ...]) -> tuple[int, ...]:
    if isinstance(text, tuple):
        return text
    items = [item.strip() for item in text.split(",")]
    if not all(item.isdecimal() for item in items):
        raise ValueError(f"{text!r} is not a list of batch sizes, such as 1,2,4")
    return tuple(map(int, items))


def _parse_gib(text: str) -> float:
    if not 0 <= float(text) < 2**20:
        raise ValueError(f"{text} is not a size in GiB")
    return float(text)


def _parse_quantize(text: str) -> str:
    if text not in (known := (*ROUNDINGS, *STORED_ONLY)):
        raise ValueError(f"{text} is not supported; these are: {', '.join(known)}")
    return text


def _parse_fast_paths(text: str | tuple[FastPath, ...]) -> tuple[FastPath, ...]:
    if isinstance(text, tuple):
        return text
    names = {name.strip() for name in text.split(",")} - {""}
    if unknown := names - {"all", *FastPath}:
        raise ValueError(f"{min(unknown)!r} is not one of all, {', '.join(FastPath)}")
    return tuple(path for path in FastPath if names & {"all", path})


_MODEL = [
    click.Option(
        ["--dtype"],
        envvar="DTYPE",
        type=click.Choice(["float32", "float16", "bfloat16"]),
        help="Type of weights and KV. [default: chosen from the device and the checkpoint]",
    ),
    click.Option(
        ["--quantize"],
        envvar=["HF_MODEL_QUANTIZE", "QUANTIZE"],
        type=_parse_quantize,
        metavar=f"[{'|'.join(ROUNDINGS)}]",
        help="Quantize a plain checkpoint as it loads. A quantized one needs no flag.",
    ),
    click.Option(
        ["--kv-cache-dtype"],
        envvar="KV_CACHE_DTYPE",
        type=click.Choice(["fp8_e4m3fn", "fp8_e5m2"]),
        help="Keep keys and values in a byte each. [default: as --dtype]",
    ),
    click.Option(
        ["--load-format"],
        envvar="LOAD_FORMAT",
        type=click.Choice(["safetensors", "dummy"]),
        default=Settings.load_format,
        help="'dummy' makes random weights on the device, for benchmarks.",
    ),
    click.Option(
        ["--weights-cache-override"],
        envvar="WEIGHTS_CACHE_OVERRIDE",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="Read the safetensors files from this folder instead.",
    ),
    click.Option(
        ["--model-tier"],
        envvar="MODEL_TIER",
        type=click.Choice([tier.value for tier in Tier]),
        help="Which code runs the model. [default: the first of these that can]",
    ),
    click.Option(
        ["--rope-scaling"],
        envvar="ROPE_SCALING",
        type=click.Choice(["linear", "dynamic"]),
        help="Stretch the model's context by --rope-factor. [default: linear, if that is given]",
    ),
    click.Option(
        ["--rope-factor"],
        envvar="ROPE_FACTOR",
        type=click.FloatRange(1, 1024),
        metavar="FACTOR",
        help="How many times longer the context gets.",
    ),
]
_ADAPTERS = [
    click.Option(
        ["--lora-adapters"],
        envvar="LORA_ADAPTERS",
        type=parse_adapters,
        default="",
        metavar="NAME[=FOLDER_OR_ID][@REVISION],...",
        help="PEFT LoRA adapters, which a request chooses among by adapter_id or model.",
    ),
    click.Option(
        ["--runtime-adapters"],
        envvar="RUNTIME_ADAPTERS",
        type=parse_places,
        default="",
        metavar="FOLDER|hub,...",
        help="Let clients load and unload adapters, from within these folders or from the Hub.",
    ),
    click.Option(
        ["--max-lora-rank"],
        envvar="MAX_LORA_RANK",
        type=click.IntRange(1, 1024),
        default=Settings.max_lora_rank,
        metavar="N",
        help="The highest rank of an adapter that is loaded at run time.",
    ),
    click.Option(
        ["--lora-slots"],
        envvar="LORA_SLOTS",
        type=click.IntRange(1, 1024),
        default=Settings.lora_slots,
        metavar="N",
        help="How many adapters can run at once. The others wait in host memory.",
    ),
]
_DEVICE = [
    click.Option(
        ["--pipeline-parallel-size"],
        envvar="PIPELINE_PARALLEL_SIZE",
        type=click.IntRange(1),
        default=1,
        metavar="N",
        help="Stages, each of which has some of the layers, and shards of its own.",
    ),
    click.Option(
        ["--attention"],
        envvar="ATTENTION",
        type=click.Choice(["flashinfer", "flashdecoding", "paged", "flashdecoding-ipex"]),
        callback=lambda _, __, name: "paged" if name == "flashdecoding-ipex" else name,
        metavar="[flashinfer|flashdecoding|paged]",
        help="Attention back end. [default: the first of these that works here]",
    ),
    click.Option(
        ["--cuda-graphs"],
        envvar="CUDA_GRAPHS",
        type=_parse_sizes,
        metavar="SIZES",
        help="Batch sizes whose decode step is captured, such as 1,2,4; 0 for none. "
        "[default: 1, 2, 4 and multiples of 8 up to 256; on a CPU, ten sizes up to 16]",
    ),
    click.Option(
        ["--cuda-memory-fraction"],
        envvar="CUDA_MEMORY_FRACTION",
        type=click.FloatRange(0, 1, min_open=True),
        default=Settings.cuda_memory_fraction,
        help="Share of each GPU's memory that the server may use.",
    ),
    click.Option(
        ["--host-cache-gib"],
        envvar="HOST_CACHE_GIB",
        type=_parse_gib,
        default=Settings.host_cache_gib,
        metavar="GIB",
        help="Host memory for each shard, to keep prefixes that its device has no room for.",
    ),
    click.Option(
        ["--disable-fast-paths"],
        envvar="DISABLE_FAST_PATHS",
        type=_parse_fast_paths,
        default="",
        metavar="NAMES",
        help=f"Use the fallbacks in place of some of {', '.join(FastPath)}; or of all.",
    ),
    click.Option(
        ["--collectives"],
        envvar="COLLECTIVES",
        type=click.Choice(["nccl", "gloo"]),
        help="How shards exchange tensors. gloo is slow on GPUs, but lets shards share one. "
        "[default: nccl on GPUs]",
    ),
]
_DECODING = [
    click.Option(
        ["--speculate"],
        envvar="SPECULATE",
        type=click.IntRange(0, MOST_DRAFT_TOKENS),
        metavar="N",
        help="Guess up to N tokens a pass where that pays, from the request's own text or with "
        "--draft-model. The output is the same, but for a GPU's rounding. "
        f"[default: 0; {_DRAFT_MODEL_TOKENS} with a draft model]",
    ),
    click.Option(
        ["--draft-model"],
        envvar="DRAFT_MODEL",
        metavar="ID[@REVISION]",
        help="A smaller model with the same tokenizer, to guess with: a Hub id or a folder.",
    ),
    click.Option(
        ["--deterministic"],
        envvar="DETERMINISTIC",
        is_flag=True,
        help="Give a request the same tokens and logprobs, to the bit, under any load.",
    ),
]
_RECOVERY = [
    click.Option(
        ["--step-timeout"],
        envvar="STEP_TIMEOUT",
        type=click.IntRange(1),
        metavar="SECONDS",
        help="A shard whose step takes this long exits. [default: 120 on a GPU, 1200 on a CPU]",
    ),
]
_OTHER = [
    click.Option(
        ["--profile-dir"],
        envvar="PROFILE_DIR",
        type=click.Path(file_okay=False, path_type=Path),
        help="Allow POST /profile, which writes torch profiler traces to this folder.",
    ),
]
# By their topic in --help.
OPTIONS = {
    "Model": _MODEL,
    "Adapters": _ADAPTERS,
    "Device": _DEVICE,
    "Decoding": _DECODING,
    "Recovery": _RECOVERY,
    "Other": _OTHER,
}
