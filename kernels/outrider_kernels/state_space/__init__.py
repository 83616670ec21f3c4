"""Mamba, Mamba2 and LFM2's short convolution, over a cache of recurrent states."""

from functools import partial

import torch

from outrider_kernels.cpu import library_for
from outrider_kernels.fast_paths import FastPath, FastPaths
from outrider_kernels.linear_attention.reference import CONV_KERNEL_SIZE
from outrider_kernels.linear_attention.workspace import VerifyShape, VerifyWorkspace
from outrider_kernels.state_space.base import StateSpace
from outrider_kernels.state_space.cpu import CpuStateSpace
from outrider_kernels.state_space.reference import TorchStateSpace
from outrider_kernels.state_space.replay import ReplayedStateSpace
from outrider_kernels.state_space.spec import (
    ConvWeights,
    GatedNorm,
    Mamba2Weights,
    ScanWeights,
    StateSpaceSpec,
)

__all__ = [
    "CONV_KERNEL_SIZE",
    "ConvWeights",
    "GatedNorm",
    "Mamba2Weights",
    "ScanWeights",
    "StateSpace",
    "StateSpaceSpec",
    "state_space_for",
    "verifying_state_space_for",
]


def state_space_for(
    spec: StateSpaceSpec,
    page_tokens: int,
    device: torch.device,
    fast_paths: FastPaths,
    graph_size: int | None = None,
    *,
    decode: bool = False,
    invariant: bool = False,
) -> StateSpace:
    """The arguments are those of `delta_rule_for`."""
    if device.type == "cuda":
        from outrider_kernels.state_space.mamba2 import FastMamba2, is_supported
        from outrider_kernels.state_space.sequential import SequentialStateSpace

        is_fast = is_supported(spec, device) and not invariant
        pdl = decode and FastPath.DEPENDENT_LAUNCH in fast_paths
        kind = FastMamba2 if is_fast else SequentialStateSpace
        return kind(spec, page_tokens, device, graph_size, decode=decode, pdl=pdl)
    if library := library_for(fast_paths):
        return CpuStateSpace(spec, library)
    return TorchStateSpace(spec, page_tokens, chunk_tokens=1 if invariant else 64)


def verifying_state_space_for(
    spec: StateSpaceSpec,
    shape: VerifyShape,
    workspace: VerifyWorkspace,
    fast_paths: FastPaths,
    *,
    invariant: bool = False,
) -> StateSpace | ReplayedStateSpace:
    """As `verifying_delta_rule_for`."""
    if workspace.device.type == "cuda" and workspace.dtype != torch.float32 and not invariant:
        from outrider_kernels.state_space.mamba2 import is_supported
        from outrider_kernels.state_space.mamba2.verify import VerifyMamba2

        if is_supported(spec, workspace.device):
            return VerifyMamba2(spec, shape, workspace, pdl=FastPath.DEPENDENT_LAUNCH in fast_paths)
    made_for = (spec, shape.page_tokens, workspace.device, fast_paths)
    create = partial(state_space_for, *made_for, invariant=invariant)
    return ReplayedStateSpace(create, spec.cache_shape, spec.input_size, shape, workspace)
