"""The deployment files, by their own tools: `make test-deploy`."""

import os
import subprocess

import pytest
import yaml
from torch.distributed import run as torchrun

import launcher
from outrider_runtime import __version__
from outrider_shard.__main__ import main as shard_main
from servers import ROOT

EVERY_VALUE = [
    *("gpus=2", "existingClaim=models", "existingSecret=keys", "otlpEndpoint=http://c:4317"),
    *("args={--max-total-tokens=4096}", "env[0].name=LOG_LEVEL", "env[0].value=debug"),
    *("resources.limits.memory=64Gi", "runtimeClassName=nvidia", "strategy.type=Recreate"),
]


def run(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_valid(path):
    """Against Kubernetes' schema, and with flags that the launcher takes."""
    run("kubernetes-validate", "--strict", path)
    containers = []
    for document in yaml.safe_load_all(path.read_text()):
        spec = document["spec"].get("template", document)["spec"]
        containers += spec.get("initContainers", []) + spec.get("containers", [])
    ours = [container for container in containers if container["image"].startswith("outrider")]
    assert ours
    assert all(container["image"].endswith(f":{__version__}") for container in ours)
    launchers = [container for container in ours if "command" not in container]
    return [launcher.main.make_context("launcher", list(one["args"])).params for one in launchers]


@pytest.mark.parametrize("values", [[], ["gpus=0"], EVERY_VALUE])
def test_the_chart(tmp_path, values):
    flags = [f"--set={value}" for value in ("modelId=a/b", *values)]
    run("helm", "lint", "--strict", "deploy/chart", *flags)
    (path := tmp_path / "all.yaml").write_text(run("helm", "template", "x", "deploy/chart", *flags))
    assert_valid(path)
    assert ("nvidia.com/gpu" in path.read_text()) == (values != ["gpus=0"])


def test_the_charts_shard_pods_listen_where_its_router_calls(tmp_path):
    """Each pod's command runs, up to torchrun."""
    values = ("modelId=a/b", *EVERY_VALUE, "shards.replicas=2", "shards.hosts=3")
    flags = [f"--set={value}" for value in (*values, "shards.args={--quantize=fp8}")]
    run("helm", "lint", "--strict", "deploy/chart", *flags)
    (path := tmp_path / "all.yaml").write_text(run("helm", "template", "x", "deploy/chart", *flags))
    (router,) = assert_valid(path)
    (pods,) = (one for one in yaml.safe_load_all(path.read_text()) if one["kind"] == "StatefulSet")
    (container,), name = pods["spec"]["template"]["spec"]["containers"], pods["metadata"]["name"]
    (tmp_path / "torchrun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (tmp_path / "torchrun").chmod(0o755)

    found = []
    for pod in range(pods["spec"]["replicas"]):
        env = (f"PATH={tmp_path}:{os.environ['PATH']}", f"HOSTNAME={name}-{pod}")
        printed = run("env", *env, *container["command"], *container["args"])
        given = torchrun.parse_args(printed.splitlines())
        assert (given.nnodes, given.node_rank) == ("3", pod % 3)
        assert given.master_addr == f"{name}-{pod // 3 * 3}.{name}"
        shard = shard_main.make_context("shard", given.training_script_args).params
        assert (shard["pipeline_parallel_size"], shard["quantize"]) == (3, "fp8")
        ports = (shard["listen"].port + rank for rank in range(int(given.nproc_per_node)))
        found += [(f"{name}-{pod}.{name}", port) for port in ports]
    assert (list(router["shard_addresses"]), router["num_replicas"]) == (found, 2)
    assert len(found) == 12


@pytest.mark.parametrize("name", ["pod-sidecar.yaml", "pod-split.yaml"])
def test_the_pods(name):
    assert_valid(ROOT / "deploy" / name)


@pytest.mark.parametrize(("more", "target"), [([], "cpu"), (["deploy/compose.gpu.yaml"], "cuda")])
def test_the_compose_files(more, target):
    files = [f"--file={name}" for name in ("deploy/compose.yaml", *more)]
    service = yaml.safe_load(run("docker-compose", *files, "config"))["services"]["outrider"]
    assert service["build"] == {"context": str(ROOT), "dockerfile": "Dockerfile", "target": target}


def test_the_dockerfile_and_its_script():
    run("hadolint", "Dockerfile")
    run("shellcheck", "deploy/install.sh")
    assert os.access(ROOT / "deploy/install.sh", os.X_OK)
