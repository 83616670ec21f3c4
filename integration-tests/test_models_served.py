"""Models of each tier, and folders of each kind, as a user starts them."""

import codecs
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from checkpoints import HUB_IDS, copy_with
from driving import Output
from matching import Reference, assert_greedy_match
from outrider_router.inputs.tokenizer import ModelTokenizer
from servers import Process, launched

TEXTS = ["Salt and black pepper, then north! " * 3 + "boat? " * i for i in range(4)]
OWN_CODE = """
import transformers

class OarConfig(transformers.LlamaConfig):
    model_type = "oar"

class OarForCausalLM(transformers.LlamaForCausalLM):
    config_class = OarConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda _, __, embedded: -embedded)
"""


def generate(client, folder):
    tokenizer = ModelTokenizer(folder)

    def one(text):
        parameters = {"max_new_tokens": 40, "details": True}
        tokens = client.ok("/generate", inputs=text, parameters=parameters)["details"]["tokens"]
        prompt = tokenizer.encode(text, add_special_tokens=True)
        return Output(prompt, [t["id"] for t in tokens], [t["logprob"] for t in tokens])

    return [one(TEXTS[0]), *ThreadPoolExecutor(len(TEXTS)).map(one, TEXTS)]


@pytest.mark.parametrize(
    ("name", "changes", "tier", "reason"),
    [
        pytest.param("tiny-qwen3.5", {}, "native", "a native family", marks=pytest.mark.slow),
        pytest.param("tiny-mamba2", {}, "native", "a native family", marks=pytest.mark.slow),
        pytest.param("tiny-phi3", {}, "native", "a native family", marks=pytest.mark.slow),
        ("tiny-gemma2", {"hidden_activation": "relu"}, "transformers-paged", "hidden_activation"),
        pytest.param(
            "tiny-mamba",
            {"hidden_act": "gelu"},
            "transformers",
            "hidden_act",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_each_tier_serves_from_a_read_only_folder_with_byte_order_marks(
    checkpoint, tmp_path, name, changes, tier, reason
):
    plain = copy_with(checkpoint(name), tmp_path / "plain", **changes)
    folder = copy_with(plain, tmp_path / "marked")
    for path in folder.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    for path in (paths := [*folder.iterdir(), folder]):
        path.chmod(0o555)
    times = list(map(os.path.getmtime, paths))  # root could still write
    with launched(folder, "--dtype", "float32") as client:
        info = client.get("/info").json()
        assert (info["tier"], info["prefix_caching"]) == (tier, tier != "transformers")
        assert reason in info["tier_reason"]
        assert f"tier: {tier} ({info['tier_reason']})" in client.process.log
        assert_greedy_match(Reference(plain), generate(client, plain))
        assert (client.metrics()["outrider_cached_tokens_total"] > 0) == info["prefix_caching"]
    assert list(map(os.path.getmtime, paths)) == times


@pytest.mark.slow
def test_an_encoder_decoder_serves_from_an_offline_cache(checkpoint):
    folder, text = checkpoint("flan-t5"), "Translate to German: The boat is small."
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    (token_ids,) = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=30)
    expected = tokenizer.decode(token_ids, skip_special_tokens=True)
    with launched(HUB_IDS["flan-t5"], env={"HF_HUB_OFFLINE": "1"}) as client:
        assert client.ok("/generate", inputs=text, parameters={})["generated_text"] == expected
        (choice,) = client.ok("/v1/completions", prompt=text, temperature=0)["choices"]
        assert (choice["text"], choice["finish_reason"]) == (expected, "stop")
        for parameters, cause in (
            ({"decoder_input_details": True}, "encoder-decoder"),
            ({"grammar": {"type": "regex", "value": "a"}}, "grammar"),
        ):
            refused = client.post("/generate", json={"inputs": text, "parameters": parameters})
            assert refused.status_code == 422
            assert cause in refused.text


@pytest.mark.slow
def test_a_models_own_code_runs_only_if_it_is_trusted(checkpoint, tmp_path):
    auto_map = {"AutoConfig": "oar.OarConfig", "AutoModelForCausalLM": "oar.OarForCausalLM"}
    changes = {"model_type": "oar", "architectures": ["OarForCausalLM"], "auto_map": auto_map}
    folder = copy_with(checkpoint("tiny-llama"), tmp_path / "oar", **changes)
    (folder / "oar.py").write_text(OWN_CODE + f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with Process("launcher", "--model-id", folder, "--port", 0) as process:
        assert process.popen.wait(120) == 1
        assert "needs --trust-remote-code" in process.log
    assert not (tmp_path / "ran").exists()
    with launched(folder, "--dtype", "float32", "--trust-remote-code") as client:
        assert client.get("/info").json()["tier"] == "transformers-paged"
        outputs = generate(client, checkpoint("tiny-llama"))
    assert_greedy_match(Reference(folder, trust_remote_code=True), outputs)


@pytest.mark.slow
def test_tgis_rope_variables_lengthen_what_a_request_may_have():
    with launched(
        HUB_IDS["smollm2"], env={"ROPE_SCALING": "dynamic", "ROPE_FACTOR": "2"}
    ) as client:
        assert client.get("/info").json()["max_total_tokens"] == 2 * 8192
