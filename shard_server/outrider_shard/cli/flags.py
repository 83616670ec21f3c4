"""The shard's flags. The launcher offers them too, so this imports no torch."""

from pathlib import Path

import click

from outrider_kernels.fast_paths import FastPath
from outrider_runtime.config import DRAFT_MODEL_TOKENS, CacheConfig, LoRAConfig, ModelConfig, Tier
from outrider_shard.lora.sources import parse_adapters, parse_places
from outrider_shard.quantization.scheme import ONLINE_QUANTIZATIONS, STORED_ONLY

MAX_DRAFT_TOKENS = 15  # a graph's padding has a single page for its token and its drafts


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
    if text not in (known := (*ONLINE_QUANTIZATIONS, *STORED_ONLY)):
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
        metavar=f"[{'|'.join(ONLINE_QUANTIZATIONS)}]",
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
        default=ModelConfig.load_format,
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
        default=LoRAConfig.max_lora_rank,
        metavar="N",
        help="The highest rank of an adapter that is loaded at run time.",
    ),
    click.Option(
        ["--lora-slots"],
        envvar="LORA_SLOTS",
        type=click.IntRange(1, 1024),
        default=LoRAConfig.lora_slots,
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
        help="The pipeline parallel size: stages, each with some of the layers and its own shards.",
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
        default=CacheConfig.cuda_memory_fraction,
        help="Share of each GPU's memory that the server may use.",
    ),
    click.Option(
        ["--host-cache-gib"],
        envvar="HOST_CACHE_GIB",
        type=_parse_gib,
        default=CacheConfig.host_cache_gib,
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
        type=click.IntRange(0, MAX_DRAFT_TOKENS),
        metavar="N",
        help="Guess up to N tokens a pass where that pays, from the request's own text or with "
        "--draft-model. The output is the same, but for a GPU's rounding. "
        f"[default: 0; {DRAFT_MODEL_TOKENS} with a draft model]",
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
