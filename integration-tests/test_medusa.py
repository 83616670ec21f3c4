"""Medusa's heads as --model-id, as TGI's users give them."""

import pytest

from driving import Output
from matching import Reference, assert_greedy_match
from servers import launched
from trained_heads import Medusa


@pytest.mark.slow
def test_the_base_model_answers_and_the_heads_are_its_drafter(checkpoint, tmp_path):
    base = checkpoint("tiny-llama")
    heads = Medusa(base, heads=3).save(tmp_path / "heads")
    parameters = {"max_new_tokens": 30, "details": True, "decoder_input_details": True}
    with launched(heads, "--dtype", "float32") as client:
        info = client.get("/info").json()
        details = client.ok("/generate", inputs="The ferry", parameters=parameters)["details"]
    assert (info["model_id"], info["drafter"], info["speculate"]) == (str(heads), "medusa", 3)
    prompt, ids = ([token["id"] for token in details[part]] for part in ("prefill", "tokens"))
    logprobs = [token["logprob"] for token in details["tokens"]]
    assert_greedy_match(Reference(base), [Output(prompt, ids, logprobs)])
