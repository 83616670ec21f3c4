import pytest

from instruction_sets import require
from outrider_kernels.fast_paths import FastPath
from outrider_proto import generate_pb2 as pb
from outrider_runtime import cores
from outrider_shard.device import cpu_threads as threads
from shard_group import shard_group


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Writes the files of a host whose affinity mask allows eight CPUs."""
    for name in ("_PROCESS_CGROUPS", "_CGROUPS", "_CPUS"):
        monkeypatch.setattr(cores, name, tmp_path / name.strip("_").lower())
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: set(range(8)))
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


V1 = {
    "process_cgroups": "5:cpuset:/x\n4:cpu,cpuacct:/docker/1",
    "cgroups/cpu/cpu.cfs_period_us": 1000,
}
V2 = {"process_cgroups": "0::/pod/app"}
SIBLINGS = {f"cpus/cpu{i}/topology/thread_siblings_list": f"{i % 6},{i % 6 + 6}" for i in range(12)}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        (SIBLINGS, 6),
        (V2 | {"cgroups/pod/app/cpu.max": "max 1000"}, 8),
        (V2 | {"cgroups/pod/app/cpu.max": "3000 1000"}, 3),
        (V2 | {"cgroups/pod/app/cpu.max": "3000 1000", "cgroups/pod/cpu.max": "2000 1000"}, 2),
        (V2 | {"cgroups/cpu.max": "1500 1000"}, 2),
        (V2 | {"cgroups/cpu.max": "100 1000"}, 1),
        (V2 | {"cgroups/cpu.max": "64000 1000"}, 8),
        (V1 | {"cgroups/cpu/cpu.cfs_quota_us": -1}, 8),
        (V1 | {"cgroups/cpu/cpu.cfs_quota_us": 4000}, 4),
    ],
)
def test_threads_follow_the_affinity_mask_and_the_quota(host, files, expected):
    host(files)
    assert threads.thread_count(world_size=1) == expected


def test_shards_divide_the_threads(host):
    assert [threads.thread_count(size) for size in (2, 3, 9)] == [4, 2, 1]


@pytest.mark.parametrize(("asked", "expected"), [("12", 12), ("3,1", 3), ("0", 8), ("many", 8)])
@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "MKL_NUM_THREADS"])
def test_a_variable_wins_if_it_is_a_count(host, monkeypatch, name, asked, expected):
    monkeypatch.setenv(name, asked)
    assert threads.thread_count(world_size=1) == expected


def test_a_shard_that_openmp_pins_has_all_its_threads_and_they_spin_briefly(
    checkpoint, monkeypatch
):
    require(FastPath.AVX2)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    with shard_group(checkpoint("tiny-llama"), 1) as group:
        asked = pb.WarmupRequest(max_rows=2, max_total_tokens=64)
        assert group.stubs[0].Warmup(asked, wait_for_ready=True, timeout=300).costs.shares_cores
        assert f"threads: {threads.thread_count(1)}\n" in group.processes[0].log
        assert "GOMP_SPINCOUNT = '40000'" in group.processes[0].log
