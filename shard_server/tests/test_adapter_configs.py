"""Each setting of an adapter_config.json gives what PEFT gives, or is refused with the cause."""

import dataclasses
import json
import shutil

import pytest

from checkpoints import change_tensors
from driving import random_prompts
from lora import save_adapter
from matching import Reference, assert_greedy_match
from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import LoRASource
from outrider_runtime.errors import StartupError
from outrider_shard.lora import files
from outrider_shard.lora.base_model import check_family
from outrider_shard.lora.config import HONOURED, ONLY, WITHOUT_EFFECT, AdapterConfig
from packers import import_bitsandbytes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, of such adapters

Q0, V1 = "model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.v_proj"


@pytest.fixture(scope="module")
def peft():
    import_bitsandbytes()
    return pytest.importorskip("peft")


@pytest.fixture(scope="module")
def edited(checkpoint, tmp_path_factory):
    """Copies of an adapter on q_proj, v_proj and down_proj, with other settings."""
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(checkpoint("even-llama"), folder, target_modules=["q_proj", "v_proj", "down_proj"])

    def edited(**changes):
        copy = shutil.copytree(folder, tmp_path_factory.mktemp("edited") / "adapter")
        path = copy / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return copy

    return edited


def assert_as_in_peft(serve, peft, base, folder):
    """Both from the start, and when it is loaded at run time."""
    driver = serve(
        base, lora_adapters=(LoRASource("it", str(folder)),), runtime_adapters=(str(folder.parent),)
    )
    store = driver.model.decoder.adapters
    digest = store.listed[0].digest
    assert [one.digest for one in store.set([pb.Adapter(source=folder.name)])] == [digest]
    request = driver.add(*random_prompts([30], vocab_size=400), 4, adapter=digest)
    driver.finish_all()
    reference = Reference(base)
    with pytest.raises(AssertionError):
        assert_greedy_match(reference, [request.sink])
    peft.PeftModel.from_pretrained(reference._model, folder)  # which changes the model in place
    assert_greedy_match(reference, [request.sink])


def test_every_field_of_peft_is_known(peft):
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert fields - HONOURED - WITHOUT_EFFECT - ONLY.keys() == set()


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ["q_proj"]},
        {"merge_weights": True, "enable_lora": None},
        {"target_modules": ["self_attn.v_proj", "proj", "k_proj", "query_key_value"]},
        {"target_modules": r".*\.1\..*(q|down)_proj"},
        {"target_modules": r".*v_proj|q_proj"},
        {"target_modules": "ALL-linear"},
        {"target_modules": "all-linear", "exclude_modules": ["down_proj", V1]},
        {"target_modules": None},
        {"exclude_modules": r".*\.0\..*"},
        {"layers_to_transform": 0},
        {"layers_to_transform": []},
        {"layers_to_transform": [1], "layers_pattern": ["h", "layers"]},
        {"layers_to_transform": [1], "target_modules": [Q0, "v_proj"]},
        {"alpha_pattern": {"v_proj": 3, V1: 40}, "use_rslora": True},
        {"fan_in_fan_out": True, "lora_dropout": 0.5, "ensure_weight_tying": True},
        {"velora_config": {"num_groups": 4}},
        {"init_lora_weights": False},
        *(
            {"init_lora_weights": how, "target_modules": ["q_proj", "k_proj"]}
            for how in ("gaussian", "eva", "orthogonal", "mica", "nora")
        ),
    ],
    ids=str,
)
def test_the_result_is_pefts(serve, peft, checkpoint, edited, changes):
    assert_as_in_peft(serve, peft, checkpoint("even-llama"), edited(**changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"target_modules": ["k_proj"]}, "targets none of the modules"),
        ({"layers_to_transform": 0, "layers_pattern": "blocks"}, "targets none of the modules"),
        ({"target_modules": "all-linear", "layers_to_transform": 0}, "needs a list"),
        ({"target_modules": [V1, *"abcdefghijklmnopqrst"], "layers_to_transform": 0}, "leaves it"),
        ({"target_modules": "("}, "no valid target modules"),
        ({"exclude_modules": 5}, "no valid target modules"),
        ({"target_modules": "all-linear", "init_lora_weights": False}, "k_proj.*random weights"),
        ({"target_modules": ["q_proj", "lm_head"], "init_lora_weights": False}, "lm_head.*random"),
        ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ({"kasa_config": {}}, "sets kasa_config"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
        ({"base_model_name_or_path": "mistralai/Mistral-7B-v0.3"}, "Mistral-7B-v0.3.*another fam"),
    ],
    ids=str,
)
def test_or_it_is_refused_with_the_cause(serve, checkpoint, edited, changes, cause):
    base, folder = checkpoint("even-llama"), edited(**changes)
    with pytest.raises(StartupError, match=f"the adapter 'it': .*{cause}"):
        serve(base, lora_adapters=(LoRASource("it", str(folder)),))
    store = serve(base, runtime_adapters=(str(folder),)).model.decoder.adapters
    assert cause.split(".*")[-1] in store.set([pb.Adapter(source=".")])[0].error


@pytest.mark.parametrize(
    ("base", "model_type", "fits"),
    [
        ("meta-llama/Llama-3.1-8B", "mistral", False),
        ("/hub/models--meta-llama--Llama-3.1-8B/snapshots/d04e59/", "mistral", False),
        ("Qwen/Qwen2.5-7B", "qwen3", False),
        ("google/gemma-2-2b", "gemma3_text", False),
        ("google/gemma-3-27b-it", "gemma3_text", True),
        ("unsloth/Meta-Llama-3.1-8B-bnb-4bit", "llama", True),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-32B", "qwen2", True),
        ("mistralai/Ministral-8B-Instruct-2410", "ministral", True),
        ("someone/Qwen2-7B-llamafied", "llama", True),
        ("/srv/LLaMA-Factory/base", "qwen2", True),
        ("unsloth/phi-4", "llama", True),
        ("/models/qwen32b", "qwen2", True),
        ("/models/qwen3b-instruct", "qwen2", True),
        ("/models/qwen3b-instruct", "llama", False),
        ("someone/house-gpt-2b", "llama", True),
        ("openai-community/gpt2-large", "llama", False),
        (None, "llama", True),
    ],
)
def test_a_name_may_tell_the_family(base, model_type, fits):
    config = AdapterConfig({"base_model_name_or_path": base})
    if fits:
        check_family(config, {"model_type": model_type}, reads_base=True)
    else:
        with pytest.raises(StartupError, match="another family"):
            check_family(config, {"model_type": model_type}, reads_base=True)


def test_so_may_the_bases_class_or_its_folder(tmp_path):
    by_class = AdapterConfig({"auto_mapping": {"base_model_class": "MistralForCausalLM"}})
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    by_folder = AdapterConfig({"base_model_name_or_path": str(tmp_path)})
    wrapped = {"model_type": "llava", "text_config": {"model_type": "mistral"}}
    for config in (by_class, by_folder):
        check_family(config, wrapped, reads_base=True)
        with pytest.raises(StartupError, match="another family"):
            check_family(config, {"model_type": "llama"}, reads_base=True)
    check_family(by_folder, {"model_type": "llama"}, reads_base=False)


def untrain_tower(tensors):
    untrained = [one for key, one in tensors.items() if "lora_B" in key and "language" not in key]
    assert [one.zero_() for one in untrained]


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("seeing-gemma3", ["q_proj", "v_proj"]),
        ("seeing-mistral3", "all-linear"),
        ("seeing-qwen3.5", ["q_proj", "qkv", "proj"]),  # one of them a convolution
    ],
)
def test_a_towers_matrices_may_be_there_untrained(serve, peft, checkpoint, tmp_path, name, targets):
    folder = save_adapter(checkpoint(name), tmp_path / "adapter", target_modules=targets)
    with pytest.raises(StartupError, match=r"it adapts (vis|multi_modal)"):
        serve(checkpoint(name), lora_adapters=(LoRASource("it", str(folder)),))
    assert_as_in_peft(serve, peft, checkpoint(name), change_tensors(folder, untrain_tower))


def test_a_client_cannot_have_any_amount_of_spare_weights_read(edited, monkeypatch):
    monkeypatch.setattr(files, "_MAX_UNUSED_WEIGHTS", 1000)
    folder = edited(target_modules=["q_proj"])
    with pytest.raises(StartupError, match="too many weights that cannot be applied"):
        files.read_adapter(folder, files.read_config(folder), lambda *_: True)


def test_a_git_lfs_pointer_is_named(edited):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9000\n"
    ((folder := edited()) / "adapter_model.safetensors").write_text(pointer)
    with pytest.raises(StartupError, match=r"adapter_model\.safetensors.*Git LFS"):
        files.read_adapter(folder, files.read_config(folder))
