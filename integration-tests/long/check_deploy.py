"""The deployment files, by their own tools: `make test-deploy`."""

import os
import subprocess

import pytest
import yaml

import launcher
from outrider_router import __version__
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
    for container in ours:
        assert container["image"].endswith(f":{__version__}")
        launcher.main.make_context("launcher", list(container["args"]))


@pytest.mark.parametrize("values", [[], ["gpus=0"], EVERY_VALUE])
def test_the_chart(tmp_path, values):
    flags = [f"--set={value}" for value in ("modelId=a/b", *values)]
    run("helm", "lint", "--strict", "deploy/chart", *flags)
    (path := tmp_path / "all.yaml").write_text(run("helm", "template", "x", "deploy/chart", *flags))
    assert_valid(path)
    assert ("nvidia.com/gpu" in path.read_text()) == (values != ["gpus=0"])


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
