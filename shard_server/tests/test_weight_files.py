"""Which of a folder's files are read, and what is said of one that cannot be."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from checkpoints import copy_with
from outrider_runtime.errors import StartupError
from outrider_shard.loader.download import fetch_model
from outrider_shard.weights.files import fingerprint, read_json
from outrider_shard.weights.readers import Checkpoint

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLE, PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
NORM = "model.norm.weight"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


@pytest.fixture
def folder_with(checkpoint, tmp_path):
    """Each of the named checkpoints has other values."""

    def folder_with(*names, **config):
        folder = copy_with(checkpoint("tiny-llama"), tmp_path / "model", **config)
        tensors = load_file(checkpoint("tiny-llama") / SINGLE)
        (folder / SINGLE).unlink()
        for number, name in enumerate(names):
            own, file = {key: tensor + number for key, tensor in tensors.items()}, name
            if name.endswith(".json"):
                file = f"part-{name.removesuffix('.index.json')}"
                index = {"metadata": {}, "weight_map": dict.fromkeys(own, file)}
                (folder / name).write_text(json.dumps(index))
            (torch.save if file.endswith(".bin") else save_file)(own, folder / file)
        return folder

    return folder_with


def opened(folder):
    return Checkpoint(folder, torch.device("cpu"), torch.float32, trusted=True)


@pytest.mark.parametrize(
    ("names", "named"),
    [
        ((INDEX, SINGLE, PICKLE), None),
        ((PICKLE, "consolidated.safetensors", INDEX), None),
        ((PICKLE_INDEX, PICKLE), None),
        (("consolidated.safetensors", PICKLE_INDEX), None),
        ((SINGLE, "consolidated.safetensors"), "consolidated.safetensors"),
        ((SINGLE, INDEX, "new.safetensors.index.json"), "new.safetensors.index.json"),
    ],
)
def test_the_weights_are_those_that_transformers_takes(folder_with, names, named):
    folder = folder_with(*names, transformers_weights=named)
    theirs = AutoModelForCausalLM.from_pretrained(folder).state_dict()[NORM]
    assert opened(folder).read_as_stored(NORM).equal(theirs)


def test_a_tensor_that_the_index_leaves_out_is_read_all_the_same(folder_with):
    folder = folder_with(INDEX)
    index = read_json(folder / INDEX)
    del index["weight_map"][NORM]
    (folder / INDEX).write_text(json.dumps(index))
    theirs = AutoModelForCausalLM.from_pretrained(folder).state_dict()[NORM]
    assert opened(folder).read_as_stored(NORM).equal(theirs)


def test_the_fingerprint_follows_the_files_that_are_read_and_no_others(folder_with):
    folder = folder_with(SINGLE, INDEX, PICKLE)
    first = fingerprint(folder, {}, ())
    (folder / PICKLE).unlink()
    assert fingerprint(folder, {}, ()) == first
    (folder / SINGLE).unlink()
    assert fingerprint(folder, {}, ()) != first


@pytest.mark.parametrize("named", ["../x.safetensors", "/x.safetensors", PICKLE, 5])
def test_the_config_may_name_only_safetensors_in_its_folder(folder_with, named):
    with pytest.raises(StartupError, match="for transformers_weights"):
        opened(folder_with(SINGLE, PICKLE, transformers_weights=named))


@pytest.mark.parametrize("name", [SINGLE, PICKLE, INDEX])
def test_a_git_lfs_pointer_is_called_that(folder_with, name):
    (path := folder_with(name) / name).write_bytes(POINTER)
    with pytest.raises(StartupError, match=f"{name} is a Git LFS pointer.*git lfs pull"):
        opened(path.parent)


def test_so_is_one_for_a_small_file_unless_nothing_reads_it(folder_with):
    folder = folder_with(SINGLE, PICKLE)
    for name in ("tokenizer.model", PICKLE):
        (folder / name).write_bytes(POINTER)
    assert fetch_model(str(folder), None, with_weights=True).folder == folder
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match=r"tokenizer\.model is a Git LFS pointer"):
        fetch_model(str(folder), None, with_weights=True)


@pytest.mark.parametrize("name", [SINGLE, PICKLE])
@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_called_that(folder_with, name, kept):
    path = folder_with(name) / name
    path.write_bytes(path.read_bytes()[:kept])
    cause = "it is truncated" if name == SINGLE else "truncated"
    with pytest.raises(StartupError, match=f"{name}: .*{cause}.*download it again"):
        opened(path.parent)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{}".encode("utf-16"), "not UTF-8 text; save it"),
        ("{}".encode("utf-16-le"), "not UTF-8 text; save it"),
        (b"", "is empty; download it again"),
        (b'{"a": 1,}', "not valid JSON.*line 1"),
        (b"[]", "is not a JSON object"),
    ],
)
def test_a_broken_json_file_is_named_with_its_fix(folder_with, name, content, cause):
    (path := folder_with(INDEX) / name).write_bytes(content)
    with pytest.raises(StartupError, match=f"{name}.*{cause}"):
        opened(path.parent)


def test_an_adapter_beside_the_weights_is_mentioned(folder_with, caplog):
    (path := folder_with(SINGLE) / "adapter_config.json").write_text("{}")
    fetch_model(str(path.parent), None, with_weights=True)
    assert "has a LoRA adapter, which is not applied" in caplog.text
