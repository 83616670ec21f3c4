"""Audio in a chat, over HTTP."""

import base64

import pytest

from audio_models import AudioReference, save_audio_model, sound
from driving import Output
from pictures import user
from servers import launched

pytestmark = pytest.mark.slow


def test_voxtral_gets_its_prompt_without_a_template_and_answers_as_transformers(tmp_path):
    folder = save_audio_model("voxtral", tmp_path / "model", chat_template=None)
    long, short = sound(2.5), sound(0.7, 1)
    given = {"data": base64.b64encode(long.file).decode(), "format": "wav"}
    message = user({"type": "input_audio", "input_audio": given}, short, "Which boat?")
    body = {"messages": [message], "max_tokens": 4, "temperature": 0, "logprobs": True}
    with launched(folder, "--dtype", "float32") as server:
        answer = server.post("/v1/chat/completions", json=body).json()

    reference = AudioReference(folder)
    prompt, inputs = reference.of_parts(["[INST]", long, short, "Which boat?[/INST]"])
    assert answer["usage"]["prompt_tokens"] == len(prompt)
    output = Output(prompt, [])
    output.inputs = inputs
    for token in answer["choices"][0]["logprobs"]["content"]:
        output.token_ids.append(0)
        logprob, best = reference.logits(output)[-1].log_softmax(-1).max(0)
        output.token_ids[-1] = int(best)
        assert token["logprob"] == pytest.approx(float(logprob), abs=1e-3)
    assert len(output.token_ids) == 4
