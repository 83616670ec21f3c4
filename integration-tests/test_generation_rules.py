"""An encoder-decoder's outputs follow its generation_config.json, as in transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from checkpoints import change_tensors
from outrider_router.api.model_defaults import ModelDefaults
from outrider_router.inputs.generation_rules import GenerationRules
from outrider_runtime.errors import StartupError
from servers import launched
from tiny_tokenizers import BOS, EOS

TEXTS = ["Salt and black pepper, then north! " * 2 + "boat? " * i for i in range(3)]
RULES = {
    "decoder_start_token_id": EOS,
    "eos_token_id": EOS,
    "forced_bos_token_id": BOS,
    "forced_eos_token_id": EOS,
    "min_length": 12,
    "no_repeat_ngram_size": 2,
}


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["native", "transformers"])
def test_requests_get_transformers_tokens(checkpoint, tmp_path, tier):
    """The model would end at once."""
    folder = shutil.copytree(checkpoint("tiny-bart"), tmp_path / "model")
    change_tensors(folder, lambda tensors: tensors["final_logits_bias"][0, EOS].fill_(50))
    (folder / "generation_config.json").write_text(json.dumps(RULES))
    model, tokenizer = (
        one.from_pretrained(folder) for one in (AutoModelForSeq2SeqLM, AutoTokenizer)
    )
    cases = [(text, limit) for text in TEXTS for limit in (6, 30)]

    with launched(folder, "--dtype", "float32", "--model-tier", tier) as client:

        def generate(text, limit, **more):
            parameters = {"max_new_tokens": limit, "details": True, **more}
            return client.ok("/generate", inputs=text, parameters=parameters)

        with ThreadPoolExecutor(len(cases)) as threads:
            replies = list(threads.map(generate, *zip(*cases, strict=True)))
        held = generate(TEXTS[0], 30, grammar={"type": "regex", "value": "a{3}"})

    assert held["generated_text"] == "aaa"
    for (text, limit), reply in zip(cases, replies, strict=True):
        ids = torch.tensor([tokenizer.encode(text)])
        start, first, *theirs = model.generate(ids, max_new_tokens=1 + limit)[0].tolist()
        assert (start, first, len(theirs)) == (EOS, BOS, min(limit, 11))
        assert [token["id"] for token in reply["details"]["tokens"]] == theirs
        assert reply["details"]["finish_reason"] == ("length" if limit == 6 else "eos_token")


def test_which_rules_are_read_and_reported(tmp_path):
    config, generation = tmp_path / "config.json", tmp_path / "generation_config.json"
    config.write_text(json.dumps(RULES | {"is_encoder_decoder": True}))
    assert GenerationRules.read(tmp_path, 9).min_tokens == 10
    generation.write_text(json.dumps({"eos_token_id": EOS, "max_length": 20}))
    assert GenerationRules.read(tmp_path, 9) is None
    generation.write_text(json.dumps(RULES | {"min_new_tokens": 3, "num_beams": 4}))
    assert GenerationRules.read(tmp_path, 9).min_tokens == 2
    assert ModelDefaults.read(tmp_path).not_applied == ("num_beams",)
    config.write_text("{}")
    assert "min_length" in ModelDefaults.read(tmp_path).not_applied


@pytest.mark.parametrize(
    ("name", "value"),
    [("forced_eos_token_id", 9), ("min_length", "long"), ("no_repeat_ngram_size", 33)],
)
def test_a_bad_rule_stops_the_start_with_its_name(tmp_path, name, value):
    (tmp_path / "generation_config.json").write_text(json.dumps(RULES | {name: value}))
    with pytest.raises(StartupError, match=rf"{name} in .*generation_config\.json.*config none"):
        GenerationRules.read(tmp_path, 9)
