"""Our calls and the image's prebuilding, against flashinfer's real Python but without a GPU.

`make test-flashinfer` runs it for several releases. Only nvcc, the compiled modules and CUDA itself
are stood in for.
"""

import os
import runpy
import sys
import tempfile
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

WORKSPACE = tempfile.TemporaryDirectory()
os.environ["FLASHINFER_WORKSPACE_BASE"] = WORKSPACE.name  # the import reads both
os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "8.0 9.0a"

import flashinfer  # noqa: E402
import tvm_ffi  # noqa: E402

from outrider_kernels import attention  # noqa: E402
from outrider_kernels.attention import AttentionSpec, BackendUnavailableError, SequenceBatch  # noqa: E402
from outrider_kernels.attention import flashinfer as backend_module  # noqa: E402
from outrider_kernels.fast_paths import FastPath  # noqa: E402
from outrider_kernels.latent_attention import LatentAttentionSpec, LatentWeights  # noqa: E402
from outrider_kernels.latent_attention.flashinfer import LatentFlashInferBackend  # noqa: E402

PREBUILD = runpy.run_path(str(Path(__file__).parents[2] / "deploy/prebuild_flashinfer.py"))["main"]
DTYPES = (torch.bfloat16, torch.float16)


@pytest.fixture
def host(monkeypatch, tmp_path):
    """An H100. Gives the names of the modules that were built, and those loaded by their paths."""
    built, loaded, empty = [], {}, torch.empty

    def build(spec):
        assert all(source.exists() for source in spec.sources)
        spec.jit_library_path.parent.mkdir(parents=True, exist_ok=True)
        spec.jit_library_path.touch()
        built.append(spec.name)

    def load(path):
        module = loaded.setdefault(Path(path), MagicMock())
        module.plan.return_value = (MagicMock(), 0) if "planabi2" in str(path) else MagicMock()
        return module

    monkeypatch.setattr(flashinfer.jit.core.JitSpecNvcc, "build", build)
    monkeypatch.setattr(tvm_ffi, "load_module", load)
    monkeypatch.setattr(flashinfer.jit.env, "FLASHINFER_AOT_DIR", tmp_path)
    monkeypatch.setattr(torch, "empty", lambda *size, pin_memory=False, **kw: empty(*size, **kw))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: (9, 0))
    if proxy := getattr(flashinfer.jit.attention.modules, "_BatchMLAModuleProxy", None):
        monkeypatch.setattr(proxy, "_validate_workspace", MagicMock())  # it wants CUDA tensors
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    for name in ("Event", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    card = MagicMock(multi_processor_count=132)
    card.shared_memory_per_multiprocessor = card.shared_memory_per_block_optin = 227 << 10
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    for name, module in list(sys.modules.items()):
        if name.startswith(("flashinfer.prefill", "flashinfer.decode", "flashinfer.mla.")):
            monkeypatch.setattr(module, "get_compute_capability", lambda _: (9, 0), raising=False)
    monkeypatch.setattr(backend_module, "_WORKSPACE_BYTES", 1024)
    flashinfer.prefill.get_batch_prefill_module.cache_clear()
    flashinfer.mla._core.get_batch_mla_module.cache_clear()
    return built, loaded


def backend_for(dtype, head_dim):
    spec = AttentionSpec(4, 2, head_dim, 16, 32, 0.25, dtype, torch.device("cpu"))
    return backend_module.FlashInferBackend(spec, frozenset({FastPath.FA3}))


def run_each_kind_of_step(dtype, head_dim):
    backend = backend_for(dtype, head_dim)
    assert FastPath.FA3 in backend.fast_paths
    cache = torch.zeros(2, 32, 16, 2, head_dim, dtype=dtype)
    table, zero = torch.arange(32, dtype=torch.int32)[None], torch.zeros(1, dtype=torch.int64)
    prefill = backend.prefill()
    for step, count in (
        (prefill, 5),
        (prefill, 300),
        (backend.decode(), 1),
        (backend.decode(1), 1),
    ):
        counts, queries = np.array([count]), torch.zeros(count, 4, head_dim, dtype=dtype)
        step.plan(SequenceBatch(table, zero, zero, torch.tensor([0, count]), counts, counts))
        for sinks in (None, torch.zeros(4)):
            step.run(queries, cache, torch.zeros_like(queries), sinks)


def run_each_kind_of_latent_step(dtype):
    spec = LatentAttentionSpec(2, 512, 16, 64, 16, 16, 32, 0.25, dtype, torch.device("cpu"))
    backend, cache = LatentFlashInferBackend(spec), torch.zeros(spec.cache_shape(32), dtype=dtype)
    weights = LatentWeights(None, torch.zeros(2, 32, 512, dtype=dtype))
    table, zero = torch.arange(32, dtype=torch.int32)[None], torch.zeros(1, dtype=torch.int64)
    for step, count in ((backend.prefill(), 3), (backend.decode(), 1), (backend.decode(1), 1)):
        counts, queries = np.array([count]), torch.zeros(count, 2, 80, dtype=dtype)
        for cached in (300, 400):  # a graph's wrapper is planned again and again
            starts = torch.tensor([0, count])
            step.plan(SequenceBatch(table, zero + cached, zero, starts, counts, counts + cached))
        step.run(queries, weights, cache, torch.zeros(count, 2, 16, dtype=dtype))


def test_the_image_prebuilds_exactly_the_modules_that_a_server_runs(host, tmp_path):
    built, loaded = host
    PREBUILD([], standalone_mode=False)
    prebuilt = set(tmp_path.rglob("*.so"))
    assert len(prebuilt) == len(built) == 14
    assert not loaded  # an image is built without the driver that loading needs
    built.clear()

    for dtype, head_dim in product(DTYPES, attention._FLASHINFER_HEAD_DIMS):
        run_each_kind_of_step(dtype, head_dim)
    for dtype in DTYPES:
        run_each_kind_of_latent_step(dtype)

    assert built == []
    assert set(loaded) == prebuilt
    assert all(module.paged_run.called or module.run.called for module in loaded.values())


def test_without_prebuilding_a_server_compiles_one_module_for_each_back_end(host):
    built, _ = host
    run_each_kind_of_step(torch.bfloat16, 128)
    assert len(built) == 2


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0)])
def test_the_images_modules_serve_ampere_ada_and_hopper(host, monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: capability)
    assert backend_for(torch.float16, 64).name == "flashinfer"


@pytest.mark.parametrize("capability", [(7, 5), (10, 0), (12, 0)])
def test_a_gpu_that_the_modules_were_not_built_for_is_refused(host, monkeypatch, capability):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: capability)
    with pytest.raises(BackendUnavailableError, match="FLASHINFER_CUDA_ARCH_LIST lacks"):
        backend_for(torch.float16, 64)
