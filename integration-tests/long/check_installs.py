"""Each way to install the committed tree serves a model from elsewhere: `make test-installs`."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from servers import ROOT, Client, Process

TORCH = "torch==2.13.0"


def run(*command, **options):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


def assert_it_serves(process):
    with Client(process) as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        answer = client.ok("/v1/chat/completions", messages=messages, temperature=0, max_tokens=20)
        assert "Paris" in answer["choices"][0]["message"]["content"]
        grammar = {"grammar": {"type": "regex", "value": "yes|no"}}
        answer = client.ok("/generate", inputs="Well?", parameters=grammar)
        assert answer["generated_text"] in ("yes", "no")
        assert client.get("/playground").status_code == 200


@pytest.mark.parametrize("way", ["wheel", "git URL", "no compiler"])
def test_a_package(checkpoint, clone, tmp_path, monkeypatch, way):
    run(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    package = f"git+file://{clone}"
    if way == "wheel":
        run(venv / "bin/pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
        (package,) = tmp_path.glob("outrider-*.whl")
    missing = dict.fromkeys(("CC", "CXX"), "no-such-compiler") if way == "no compiler" else {}
    run(venv / "bin/pip", "install", TORCH, package, env=os.environ | missing)
    shutil.rmtree(clone)
    monkeypatch.chdir(tmp_path)
    with Process(
        venv / "bin/launcher", "--model-id", checkpoint("smollm2"), "--port", 0
    ) as process:
        assert_it_serves(process)
        (line,) = re.findall("CPU kernels: .*", process.log)
        assert ("PyTorch path serves" in line) == (way == "no compiler")


def test_the_images_of_a_router_without_torch_and_of_cpu_shards(clone, tmp_path, monkeypatch):
    for target in ("router", "cpu"):
        env = {"TORCH_INDEX_URL": ""} | os.environ
        run(clone / "deploy/install.sh", target, tmp_path / target, env=env)
    shutil.rmtree(clone)
    assert not list(tmp_path.glob("router/lib/*/site-packages/torch"))
    monkeypatch.chdir(tmp_path)
    env = {"HF_HOME": str(tmp_path / "data"), "MODEL_ID": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    env |= {"SHARD_UDS_PATH": str(tmp_path / "s"), "PORT": "0"}
    with (
        Process(tmp_path / "cpu/bin/launcher", "--only-run", "shards", env=env) as shards,
        Process(tmp_path / "router/bin/launcher", env=env | {"ONLY_RUN": "router"}) as router,
    ):
        assert_it_serves(router)
        assert re.search("CPU kernels: (avx|amx)", shards.log)
