"""Which device a rank runs on, and in which type."""

import torch

from outrider_kernels.fast_paths import CPU_FAST_PATHS, FastPath, FastPaths
from outrider_runtime.errors import StartupError
from outrider_shard.device.cpu_threads import thread_count

_FP8_CAPABILITIES = {"fp8_e5m2": (8, 0), "fp8_e4m3fn": (8, 9)}  # the minimum that Triton needs


def claim_device(
    local_rank: int, local_world_size: int, collectives: str | None = None
) -> torch.device:
    """Choose this rank's device and make it the calling thread's."""
    if not torch.cuda.is_available():
        if collectives == "nccl":
            raise StartupError("--collectives nccl needs GPUs, and torch sees none")
        torch.set_num_threads(thread_count(local_world_size))
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if local_world_size > gpus and collectives != "gloo":  # NCCL refuses two ranks on one GPU
        raise StartupError(
            f"this host's rank {gpus} has no GPU: {local_world_size} shards need as many, "
            f"and torch sees {gpus}"
        )
    torch.cuda.set_device(local_rank % gpus)
    return torch.device("cuda", local_rank % gpus)


def ranks_per_gpu(local_world_size: int) -> int:
    return -(-local_world_size // torch.cuda.device_count())


def choose_cache_dtype(requested: str | None, device: torch.device) -> torch.dtype | None:
    """None for the model's dtype."""
    if requested and device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        usable = [name for name, minimum in _FP8_CAPABILITIES.items() if capability >= minimum]
        if requested not in usable:
            fix = f"give {usable[0]}" if usable else "leave it out"
            raise StartupError(f"--kv-cache-dtype: this GPU has no {requested}; {fix}")
    return getattr(torch, requested.replace("fp8", "float8")) if requested else None


def choose_dtype(
    requested: str | None,
    stored: str | None,
    device: torch.device,
    fast_paths: FastPaths = frozenset(),
    *,
    overflows_float16: bool = False,
) -> torch.dtype:
    """`stored` is the type that the checkpoint's config names."""
    on_gpu = device.type == "cuda"
    lacks_bfloat16 = on_gpu and torch.cuda.get_device_capability(device) < (8, 0)
    without_bfloat16 = "float32" if overflows_float16 else "float16"
    if requested == "bfloat16" and lacks_bfloat16:
        raise StartupError(
            f"this GPU has no bfloat16; leave --dtype out, or give {without_bfloat16}"
        )
    if requested or lacks_bfloat16:
        dtype: torch.dtype = getattr(torch, requested or without_bfloat16)
        return dtype
    keeps_float16 = stored == "float16" and not overflows_float16
    if on_gpu:
        return torch.float16 if keeps_float16 else torch.bfloat16
    if stored == "float32":  # in bfloat16, GPT-2's logprobs move by over a nat
        return torch.float32
    if fast_paths & CPU_FAST_PATHS:
        widens_both = fast_paths.isdisjoint({FastPath.AVX512_BF16, FastPath.AMX})  # at one speed
        return torch.float16 if widens_both and keeps_float16 else torch.bfloat16
    # In PyTorch, emulated bfloat16 is several times slower than float32.
    features = torch.cpu.get_capabilities()
    has_bfloat16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if has_bfloat16 and stored == "bfloat16" else torch.float32
