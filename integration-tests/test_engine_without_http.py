"""`AsyncEngine` as a library, in a fresh interpreter, in front of a real shard."""

import json
import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM

import engine_program
from servers import Process


def test_an_engine_generates_cancels_and_shuts_down_with_no_web_framework_or_torch(
    checkpoint, tmp_path
):
    folder, socket = checkpoint("tiny-llama"), tmp_path / "shard"
    flags = ("--socket", socket, "--dtype", "float32")
    with Process("outrider_shard", folder, *flags, env={"CUDA_VISIBLE_DEVICES": ""}):
        command = [sys.executable, "-P", engine_program.__file__, folder, socket]
        program = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert program.returncode == 0, program.stderr
    seen = json.loads(program.stdout)

    prompt = engine_program.PROMPT
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = reference(torch.tensor([prompt + seen["token_ids"]])).logits[0, len(prompt) - 1 :]
    assert seen["token_ids"] == logits[:6].argmax(-1).tolist()
    assert seen["running"] == [1, 0]
    assert seen["errors"] == ["the server is shutting down"] * 2
    assert seen["tasks"] == []
    assert not {"fastapi", "starlette", "uvicorn", "click", "torch"} & set(seen["modules"])
