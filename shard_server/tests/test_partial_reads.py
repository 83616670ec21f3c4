"""A rank reads only its own part of a checkpoint, by the bytes that any operation touches."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.loader.model_loader import load_model
from packers import quantize, quantize_stacks

CODES = r"layers\.\d+\.(self_attn|mlp|block_sparse_moe)\..*(_proj|w\d)\.(q?weight|weight_packed)$"
SLOW = (None, "fp8-block", "awq", "w4a16", "nvfp4", "bnb-int8", "bnb-nf4")


class BytesRead(TorchDispatchMode):
    """The file is mapped, so a tensor's address gives its place in the file."""

    def __init__(self, path):
        super().__init__()
        self._path, self._mappings = str(path.resolve()), []
        self.is_read = torch.zeros(path.stat().st_size, dtype=torch.bool)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        reads = not (func.is_view or re.search("empty|_like|set_", func.__name__))
        for one in tree_leaves(args) if reads else ():
            if torch.is_tensor(one) and (start := self._offset_of(one)) is not None:
                strides = [stride * one.itemsize for stride in one.stride()]
                self.is_read.as_strided((*one.shape, one.itemsize), (*strides, 1), start).fill_(1)
        return func(*args, **kwargs or {})

    def _offset_of(self, tensor):
        if tensor.untyped_storage().resizable():  # torch allocated it
            return None
        if not self._mappings:
            lines = Path("/proc/self/maps").read_text().splitlines()
            spans = (line.split()[0].split("-") for line in lines if line.endswith(self._path))
            self._mappings = [range(int(start, 16), int(stop, 16)) for start, stop in spans]
        address = tensor.data_ptr()
        return next((address - one.start for one in self._mappings if address in one), None)


def shares_read(folder, ranks, **settings):
    """By each tensor's name, the share of its bytes that each of the `ranks` reads."""
    path, config = folder / "model.safetensors", OutriderConfig.of(dtype="float32", **settings)
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    spans = {name: one["data_offsets"] for name, one in header.items() if name != "__metadata__"}
    shares = {name: [] for name in spans}
    for rank in ranks:
        with BytesRead(path) as seen:
            load_model(folder, config, rank, torch.device("cpu"))
        for name, span in spans.items():
            # Rounded, since safetensors touches the first byte of a tensor that it maps.
            shares[name].append(round(float(seen.is_read[start:][slice(*span)].double().mean()), 3))
    return shares


@pytest.mark.parametrize(
    "form",
    ["gptq", *(pytest.param(one, marks=pytest.mark.slow) for one in SLOW)],
)
def test_a_rank_reads_its_experts_and_its_slice_of_the_other_matrices(checkpoint, tmp_path, form):
    folder = checkpoint("even-glm4-moe")
    if form:
        quantize(form, folder, folder := tmp_path / "packed", skipped=r"\.gate$|lm_head")
    ranks = [ParallelState(rank, 2, stage, 2) for stage in range(2) for rank in range(2)]
    shares = shares_read(folder, ranks, enable_expert_parallel=True)
    matrices = [name for name in shares if re.search(CODES, name)]
    assert len(matrices) == 2 * 4 + 3 * (1 + 1 + 9)
    for name in (name for name in shares if ".layers." in name):
        first, second = shares[name][:2], shares[name][2:]
        own, other_stage = (first, second) if ".layers.0." in name else (second, first)
        assert other_stage == [0, 0], name
        if expert := re.search(r"\.experts\.(\d+)", name):
            holder = int(expert[1]) >= 4
            assert own[not holder] == 0, name
            assert own[holder] == 1 or name not in matrices, name
        elif name in matrices:
            is_cut_by_rows_only = form == "bnb-nf4" and re.search("(o|down)_proj", name)
            assert own == ([1, 1] if is_cut_by_rows_only else [0.5, 0.5]), name


@pytest.mark.parametrize("expert_parallel", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_rank_reads_its_part_of_stacked_experts(checkpoint, tmp_path, expert_parallel):
    folder = tmp_path / "packed"
    quantize_stacks("mxfp4-openai", checkpoint("even-gpt-oss"), folder, tmp_path / "plain")
    ranks = [ParallelState(rank, 2) for rank in range(2)]
    shares = shares_read(folder, ranks, enable_expert_parallel=expert_parallel)
    stacks = [one for name, one in shares.items() if name.endswith(("_blocks", "_scales"))]
    assert stacks == [[0.5, 0.5] if expert_parallel else [0.4, 0.6]] * 8
