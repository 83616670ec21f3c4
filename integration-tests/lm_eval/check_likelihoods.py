"""lm-evaluation-harness gets the same log-likelihoods from us as from transformers.

`make test-lm-eval` runs this. The questions are model-written, and only there to be scored.
"""

import json
import subprocess

import pytest

from checkpoints import HUB_IDS
from servers import ROOT

MODEL = HUB_IDS["smollm2"]
QUESTIONS = [
    ("The capital of France is", ["Paris", "a large cheese", "Berlin"]),
    ("Water freezes at zero degrees", ["Celsius", "of separation", "north"]),
    ("Two plus two equals", ["four", "twenty-two", "the moon"]),
    ("An owl hunts at", ["night", "the post office", "🦉 森"]),
    ("The opposite of hot is", ["cold", "a hotter day", "ñu"]),
    ("def add(a, b):\n    return", ["a + b", "None", "add(a, b) * 2"]),
    ("Bees make", ["honey", "furniture", "long speeches about tax"]),
    ("Monday, Tuesday, " * 200 + "then", ["Wednesday", "Monday", "nothing"]),
]


def scores(folder, model, arguments):
    """Each choice's log-likelihood, and whether greedy decoding would give it."""
    subprocess.run(
        [
            *(ROOT / ".venv-eval/bin/lm_eval", "--model", model, "--model_args", arguments),
            *("--tasks", "small", "--include_path", folder, "--device", "cpu", "--batch_size", "4"),
            *("--log_samples", "--output_path", folder / model),
        ],
        check=True,
    )
    (samples,) = (folder / model).rglob("samples_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    return [(float(p), str(greedy)) for row in rows for p, greedy in row["filtered_resps"]]


def test_log_likelihoods_equal_those_of_the_transformers_back_end(server, tmp_path):
    data = tmp_path / "small.jsonl"
    data.write_text("".join(json.dumps({"text": t, "choices": c}) + "\n" for t, c in QUESTIONS))
    task = {
        "task": "small",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "small.yaml").write_text(json.dumps(task))

    url = server.base_url.join("/v1/completions")
    ours = scores(tmp_path, "local-completions", f"model={MODEL},base_url={url}")
    theirs = scores(tmp_path, "hf", f"pretrained={MODEL},dtype=float32")
    assert len(ours) == 3 * len(QUESTIONS)
    print(
        "largest difference:", max(abs(a - b) for (a, _), (b, _) in zip(ours, theirs, strict=True))
    )
    assert [p for p, _ in ours] == pytest.approx([p for p, _ in theirs], abs=1e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    assert {greedy for _, greedy in ours} == {"True", "False"}
