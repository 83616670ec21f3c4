import os

import pytest
import torch

from outrider_kernels.fast_paths import (
    GPU_FAST_PATHS,
    INSTRUCTION_SETS,
    FastPath,
    choose_fast_paths,
)

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is defined

os.environ["STANDBY_SHARDS"] = "false"  # so that a launcher has the same children on any host

# Left to themselves, the SDKs send traces and version checks to their makers.
os.environ.update(
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    PYDANTIC_AI_NO_BANNER="1",
    ANTHROPIC_OPEN_TELEMETRY="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
)

pytest.register_assert_rewrite("every_way", "fake_shard", "histories", "matching", "servers")
pytest.register_assert_rewrite("chat_apis", "scripted_server", "sdk_types")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(scope="session")
def fast_paths(device):
    """All that the GPU has, or all that Triton's interpreter can run."""
    if device.type == "cuda":
        return choose_fast_paths(torch.cuda.get_device_capability(), shards=1)
    return GPU_FAST_PATHS - {FastPath.DEPENDENT_LAUNCH, FastPath.FA3}


@pytest.fixture(params=INSTRUCTION_SETS)
def instructions(request):
    """Each build of the CPU kernels that this host can run."""
    import instruction_sets

    return instruction_sets.require(request.param)


@pytest.fixture
def three_threads():
    """So that work divides unevenly, and on two cores a thread also falls behind."""
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(usual)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a named model. Tests change only copies of it."""
    import checkpoints

    root = tmp_path_factory.mktemp("checkpoints")
    return lambda name: checkpoints.folder_of(name, root)
