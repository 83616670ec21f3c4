"""The shard's flags. The launcher offers them too, so this imports no torch."""

from pathlib import Path

import click

from outrider_kernels.fast_paths import FastPath
from outrider_runtime.cli.options import int_option, option
from outrider_runtime.config import MAX_DRAFT_TOKENS, Tier
from outrider_shard.lora.sources import parse_adapters, parse_places
from outrider_shard.quantization.scheme import ONLINE_QUANTIZATIONS, STORED_ONLY


def _parse_sizes(text: str | tuple[int, ...]) -> tuple[int, ...]:
    if isinstance(text, tuple):
        return text
    items = [item.strip() for item in text.split(",")]
    if not all(item.isdecimal() for item in items):
        raise ValueError(f"{text!r} is not a list of batch sizes, such as 1,2,4")
    return tuple(map(int, items))


def _parse_acceptance_length(text: str) -> float:
    if not 1 <= float(text) <= MAX_DRAFT_TOKENS + 1:
        raise ValueError(f"{text} is not between 1 and {MAX_DRAFT_TOKENS + 1} tokens a pass")
    return float(text)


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


OPTIONS = {  # by their topic in --help
    "Model": [
        option(
            "--dtype",
            "Type of weights and KV. [default: chosen from the device and the checkpoint]",
            type=click.Choice(["float32", "float16", "bfloat16"]),
        ),
        option(
            "--quantize",
            "Quantize a plain checkpoint as it loads. A quantized one needs no flag.",
            envvar=["HF_MODEL_QUANTIZE", "QUANTIZE"],
            type=_parse_quantize,
            metavar=f"[{'|'.join(ONLINE_QUANTIZATIONS)}]",
        ),
        option(
            "--kv-cache-dtype",
            "Keep keys and values in a byte each. [default: as --dtype]",
            type=click.Choice(["fp8_e4m3fn", "fp8_e5m2"]),
        ),
        option(
            "--load-format",
            "'dummy' makes random weights on the device, for benchmarks.",
            type=click.Choice(["safetensors", "dummy"]),
        ),
        option(
            "--weights-cache-override",
            "Read the safetensors files from this folder instead.",
            type=click.Path(exists=True, file_okay=False, path_type=Path),
        ),
        option(
            "--model-tier",
            "Which code runs the model. [default: the first of these that can]",
            type=click.Choice([tier.value for tier in Tier]),
        ),
        option(
            "--runner",
            "Whether the model generates text, or pools its input. With auto, its files decide.",
            type=click.Choice(["auto", "generate", "pooling"]),
            envvar="OUTRIDER_RUNNER",
        ),
        option(
            "--convert",
            "Serve the model as an embedder or a classifier, whatever its files say.",
            type=click.Choice(["auto", "none", "embed", "classify"]),
            envvar="OUTRIDER_CONVERT",
        ),
        option(
            "--pooling",
            "How an embedder's tokens become one vector. [default: as its files say]",
            type=click.Choice(["cls", "mean", "last-token"]),
        ),
        option(
            "--rope-scaling",
            "Stretch the model's context by --rope-factor. [default: linear, if that is given]",
            type=click.Choice(["linear", "dynamic"]),
        ),
        option(
            "--rope-factor",
            "How many times longer the context gets.",
            type=click.FloatRange(1, 1024),
            metavar="FACTOR",
        ),
    ],
    "Adapters": [
        option(
            "--lora-adapters",
            "PEFT LoRA adapters, which a request chooses among by adapter_id or model.",
            type=parse_adapters,
            default="",
            metavar="NAME[=FOLDER_OR_ID][@REVISION],...",
        ),
        option(
            "--runtime-adapters",
            "Let clients load and unload adapters, from within these folders or from the Hub.",
            type=parse_places,
            default="",
            metavar="FOLDER|hub,...",
        ),
        int_option(
            "--max-lora-rank",
            "The highest rank of an adapter that is loaded at run time.",
            most=1024,
        ),
        int_option(
            "--lora-slots",
            "How many adapters can run at once. The others wait in host memory.",
            most=1024,
        ),
    ],
    "Device": [
        int_option(
            "--pipeline-parallel-size",
            "The pipeline parallel size: stages, each with some of the layers and its own shards.",
        ),
        option(
            "--enable-expert-parallel",
            "Give each shard some whole experts of a MoE layer, and not a slice of every expert.",
            is_flag=True,
        ),
        option(
            "--attention",
            "Attention back end. [default: the first of these that works here]",
            type=click.Choice(["flashinfer", "flashdecoding", "paged", "flashdecoding-ipex"]),
            callback=lambda _, __, name: "paged" if name == "flashdecoding-ipex" else name,
            metavar="[flashinfer|flashdecoding|paged]",
        ),
        option(
            "--cuda-graphs",
            "Batch sizes whose decode step is captured, such as 1,2,4; 0 for none. "
            "[default: 1, 2, 4 and multiples of 8 up to 256; on a CPU, ten sizes up to 16]",
            type=_parse_sizes,
            metavar="SIZES",
        ),
        option(
            "--cuda-memory-fraction",
            "Share of each GPU's memory that the server may use.",
            type=click.FloatRange(0, 1, min_open=True),
        ),
        option(
            "--host-cache-gib",
            "Host memory for each shard, to keep prefixes that its device has no room for.",
            type=_parse_gib,
            metavar="GIB",
        ),
        option(
            "--disable-fast-paths",
            f"Use the fallbacks in place of some of {', '.join(FastPath)}; or of all.",
            type=_parse_fast_paths,
            default="",
            metavar="NAMES",
        ),
        option(
            "--collectives",
            "How shards exchange tensors. gloo is slow on GPUs, but lets shards share one. "
            "[default: nccl on GPUs]",
            type=click.Choice(["nccl", "gloo"]),
        ),
    ],
    "Decoding": [
        int_option(
            "--speculate",
            "Draft up to N tokens a pass where that pays: with --draft-model, with the "
            "checkpoint's own MTP head, or else from the request's text. 0 turns it off. The "
            "output is the same, but for a GPU's rounding. "
            "[default: on with --draft-model or an MTP head]",
            least=0,
            most=MAX_DRAFT_TOKENS,
        ),
        option(
            "--draft-model",
            "A draft head made for this model, such as EAGLE-3, or a smaller model with the same "
            "tokenizer: a Hub id or a folder.",
            metavar="ID[@REVISION]",
        ),
        option(
            "--speculative-method",
            "Without --draft-model: ngram drafts from the request's text alone, and mtp stops "
            "start-up unless the checkpoint's MTP head loads. "
            "[default: that head if there is one and it fits]",
            type=click.Choice(["mtp", "ngram"]),
        ),
        option(
            "--fixed-acceptance-length",
            "For benchmarks, with --load-format dummy: accept drafts, right or not, so that a "
            "pass gives this many tokens on average.",
            type=_parse_acceptance_length,
            metavar="TOKENS",
        ),
        option(
            "--deterministic",
            "Give a request the same tokens and logprobs, to the bit, under any load.",
            is_flag=True,
        ),
    ],
    "Recovery": [
        int_option(
            "--step-timeout",
            "A shard whose step takes this long exits. [default: 120 on a GPU, 1200 on a CPU]",
            metavar="SECONDS",
        ),
    ],
    "Other": [
        option(
            "--profile-dir",
            "Allow POST /profile, which writes torch profiler traces to this folder.",
            type=click.Path(file_okay=False, path_type=Path),
        ),
    ],
}
