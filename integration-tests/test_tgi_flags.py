"""A command line or an environment written for TGI works unchanged."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import launcher
from checkpoints import copy_with
from servers import Client, Process

HONOURED = {
    "revision": "main",
    "sharded": "false",
    "num-shard": 1,
    "dtype": "bfloat16",
    "cuda-graphs": "1,2",
    "speculate": 2,
    "cuda-memory-fraction": 0.9,
    "max-concurrent-requests": 7,
    "max-best-of": 3,
    "max-stop-sequences": 5,
    "max-top-n-tokens": 2,
    "max-client-batch-size": 6,
    "max-input-length": 100,
    "max-total-tokens": 120,
    "max-batch-prefill-tokens": 64,
    "max-batch-total-tokens": 256,
    "max-batch-size": 2,
    "validation-workers": 1,
    "payload-limit": 2000000,
    "disable-grammar-support": True,
    "watermark-gamma": 0.4,
    "watermark-delta": 1.5,
    "hostname": "127.0.0.1",
    "port": 0,
    "api-key": "hunter2",
    "cors-allow-origin": "https://a.example",
    "graceful-termination-timeout": 5,
    "trust-remote-code": True,
    "json-output": True,
    "otlp-service-name": "llm",
}
IDLE = {
    "disable-custom-kernels": True,
    "waiting-served-ratio": 1.2,
    "max-waiting-tokens": 20,
    "enable-prefill-logprobs": True,
    "prometheus-port": 9000,
    "master-addr": "localhost",
    "master-port": 29500,
    "usage-stats": "off",
    "ngrok": True,
    "ngrok-authtoken": "token",
    "ngrok-edge": "edge",
}
VARIABLES = {
    "ATTENTION": "flashdecoding-ipex",
    "PREFIX_CACHING": "nope",
    "LOG_LEVEL": "warn,text_generation_router=debug",
    "PREFILL_CHUNKING": "0",
    "TGI_WIGGLE_ROOM": "0.8",
}


@pytest.mark.slow
@pytest.mark.parametrize("given_as", ["flags", "variables"])
def test_everything_at_once(checkpoint, tmp_path, given_as):
    folder = copy_with(checkpoint("tiny-llama"), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    settings = HONOURED | IDLE
    settings |= {
        "model-id": folder,
        "weights-cache-override": checkpoint("tiny-llama"),
        "tokenizer-config-path": folder / "tokenizer_config.json",
        "huggingface-hub-cache": tmp_path / "hub",
        "shard-uds-path": tmp_path / "s",
    }
    flags, env = ["--env"], dict(VARIABLES)
    for name, value in settings.items():
        if given_as == "flags":
            flags += [f"--{name}"] if value is True else [f"--{name}", value]
        else:
            env[name.upper().replace("-", "_")] = "true" if value is True else str(value)

    with Process("launcher", *flags, env=env) as process, Client(process) as client:
        assert client.get("/info").status_code == 401
        info = client.get("/info", headers={"authorization": "Bearer hunter2"}).json()
        for name in info.keys() & {name.replace("-", "_") for name in HONOURED}:
            assert info[name] == HONOURED[name.replace("_", "-")], name
        assert (info["max_input_tokens"], info["prefix_caching"]) == (100, False)
        assert (tmp_path / "s-0").is_socket()
        assert client.post("/v1/completions", json={"prompt": "A"}).status_code == 401
        client.headers["authorization"] = "Bearer hunter2"
        assert len(client.ok("/v1/completions", prompt="A", n=5)["choices"]) == 5
        regex = {"prompt": "A", "response_format": {"type": "regex", "value": "a"}}
        assert "off on this server" in client.post("/v1/completions", json=regex).text

        assert not any("hunter2" in " ".join(child.cmdline()) for child in process.children())
        for name in (*(f"--{flag}" for flag in IDLE), "PREFILL_CHUNKING", "TGI_WIGGLE_ROOM"):
            assert process.log.count(f"{name} has no effect") == 1
        assert "transformers 5" in process.log
        assert process.log.count("INFO") == 1  # the address


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        (["--quantize", "exl2"], {}, "exl2 is not supported"),
        ([], {"HF_MODEL_QUANTIZE": "gguf"}, "gguf is not supported"),
        (["--kv-cache-dtype", "int4"], {}, "'int4' is not one of"),
        ([], {"LORA_ADAPTERS": "a=x,a=y"}, "two adapters are named 'a'"),
        (["--runtime-adapters", "true"], {}, "neither a folder nor the word hub"),
        (["--max-input-length", "9", "--max-input-tokens", "9"], {}, "not both"),
        (["--sharded", "true"], {"SM_NUM_GPUS": "1"}, "--sharded true"),
        (["--sharded", "false", "--num-shard", "2"], {}, "--sharded false"),
        (["--speculate", "16"], {}, "16 is not in the range 0<=x<=15"),
        ([], {"SPECULATE": "-1"}, "-1 is not in the range"),
        (["--fixed-acceptance-length", "3"], {}, "needs --load-format dummy"),
        (["--fixed-acceptance-length", "nan"], {}, "nan is not between 1 and 16"),
        (
            ["--fixed-acceptance-length", "3", "--speculate", "0"],
            {"LOAD_FORMAT": "dummy"},
            "--speculate is 0",
        ),
        (["--hostname", ""], {}, "it is empty"),
    ],
)
def test_what_would_change_the_results_stops_start_up(monkeypatch, flags, env, cause):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # keep this process's own
    result = CliRunner().invoke(launcher.main, flags, env=env | {"HF_MODEL_ID": "./nowhere"})
    assert result.exit_code != 0
    assert cause in result.output


def test_the_alias_gives_help_by_topic():
    alias = Path(sys.executable).with_name("text-generation-launcher")
    text = subprocess.run([alias, "-h"], capture_output=True, text=True, check=True).stdout
    assert text.index("\nBatching:") < text.index("--max-batch-size") < text.index("\nSampling:")
