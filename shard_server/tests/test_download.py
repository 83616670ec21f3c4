"""Fetching a model from a Hub of our own, on loopback."""

import json
import shutil
from urllib.parse import unquote

import pytest
from huggingface_hub import constants

from mock_hub import COMMIT, mock_hub
from outrider_runtime.errors import StartupError
from outrider_shard.loader.download import fetch_model
from outrider_shard.lora.sources import fetch_adapter

NEWER = "c" * 40
WANTED = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights"}
ADAPTER = {"adapter_config.json": b"{}\n", "adapter_model.safetensors": b"lora"}
FILES = WANTED | {"pytorch_model.bin": b"pickle", "onnx/config.json": b"{ }"}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(monkeypatch):
    with mock_hub(FILES, monkeypatch) as hub:
        yield hub


@pytest.fixture
def fetch(hub, tmp_path):
    return lambda *named: fetch_model(*named, with_weights=True, cache=tmp_path)


def test_only_the_needed_files_come_and_all_from_the_commit_of_the_config(fetch):
    folder, commit = fetch("org/model", None)
    assert commit == COMMIT
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == WANTED


def test_the_last_commit_that_was_fetched_is_found_offline(hub, fetch, monkeypatch):
    fetch("org/model", None)
    hub.commit = NEWER
    online = fetch("org/model", None)
    assert online.commit == NEWER
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("org/model", None) == online


def test_an_adapter_that_was_fetched_is_found_offline(hub, tmp_path, monkeypatch):
    hub.files = FILES | ADAPTER
    folder = fetch_adapter("org/model", tmp_path)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == ADAPTER
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_adapter("org/model", tmp_path) == folder


def test_offline_with_nothing_cached_says_that_it_is_offline(fetch, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="HF_HUB_OFFLINE"):
        fetch("org/model", None)


@pytest.mark.parametrize("refused", ["config.json", "/tree/", "model.safetensors"])
def test_a_refusal_at_any_point_is_the_error_each_time(hub, fetch, refused):
    hub.refused = refused
    for _ in range(2):
        with pytest.raises(StartupError, match=f"(?s)403 Forbidden.*{refused}"):
            fetch("org/model", None)


@pytest.mark.parametrize("refused", ["config.json", "/tree/"])
def test_the_cache_serves_with_a_warning_while_the_hub_fails(hub, fetch, refused, caplog):
    old = fetch("org/model", None)
    hub.commit, hub.refused = NEWER, refused
    assert fetch("org/model", None) == old
    assert "using the cache's org/model: 403 Forbidden" in caplog.text


def test_a_broken_update_leaves_the_old_commit_to_serve_offline(hub, fetch, monkeypatch):
    old = fetch("org/model", None)
    hub.commit, hub.refused = NEWER, "model.safetensors"
    with pytest.raises(StartupError):
        fetch("org/model", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("org/model", None) == old


@pytest.mark.parametrize(
    "files",
    [{}, {"pytorch_model.bin": b"pickle"}, {INDEX: b'{"weight_map": {"a": "gone.safetensors"}}'}],
    ids=["none", "untrusted", "a part is missing"],
)
def test_so_does_an_update_without_usable_weights(hub, fetch, monkeypatch, files):
    old = fetch("org/model", None)
    hub.commit, hub.files = NEWER, {"config.json": b"{}"} | files
    with pytest.raises(StartupError, match=r"org/model has .*no \w+\.safetensors"):
        fetch("org/model", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch("org/model", None) == old


def test_a_start_with_weights_from_elsewhere_gets_the_same_config_offline(
    hub, fetch, tmp_path, monkeypatch
):
    fetch("org/model", None)
    hub.commit = NEWER
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert fetch_model("org/model", None, with_weights=False, cache=tmp_path).commit == NEWER


def test_an_index_that_names_no_file_is_refused(hub, fetch):
    hub.files = {"config.json": b"{}", INDEX: b'{"weight_map": {"a": 1}}'}
    with pytest.raises(StartupError, match=f"{INDEX} has a value that is not a file's name"):
        fetch("org/model", None)


@pytest.mark.parametrize(
    ("named", "message"),
    [
        (("org/other", None), "org/other has no config.json"),
        (("org/model", "v9"), "org/model has no revision 'v9'"),
        (("a/b/c", None), "'a/b/c' is neither a folder nor a valid Hub id"),
    ],
)
def test_what_the_hub_lacks_is_named(fetch, named, message):
    with pytest.raises(StartupError) as raised:
        fetch(*named)
    assert raised.value.message.partition(";")[0] == message


SHARDED = {
    INDEX: b'{"weight_map": {"a": "one.safetensors", "b": "parts/[2].safetensors"}}',
    "one.safetensors": b"first",
    "parts/[2].safetensors": b"second",
}
SMALL = {
    "generation_config.json": b'{"eos_token_id": 3}',
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tool_use.jinja": b"{{ tools }}",
    "tokenizer_config.json": b"{  }",
    "tokenizer.json": b"[]",
}
WHOLE = {"config.json": b"{}"} | SMALL | SHARDED


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, {"model.safetensors"}),
        ({"transformers_weights": "consolidated.safetensors"}, {"consolidated.safetensors"}),
        ({"transformers_weights": INDEX}, SHARDED.keys() - {INDEX}),
    ],
)
def test_only_the_weights_that_transformers_takes_come(hub, tmp_path, config, expected):
    own = {"config.json": json.dumps(config).encode(), "consolidated.safetensors": b"all"}
    hub.files = FILES | SHARDED | own
    fetch_model("org/model", None, with_weights=True, cache=tmp_path, trusted=True)
    assert weights_sent(hub) == expected


def test_copies_of_the_model_in_other_folders_do_not_come(hub, fetch):
    """As gpt-oss has them."""
    copies = ("original/config.json", "original/model.safetensors", "metal/model.bin")
    hub.files = WHOLE | dict.fromkeys(copies, b"{    }")
    fetch("org/model", None)
    assert {unquote(name) for name, _ in hub.downloads}.isdisjoint(copies)
    assert weights_sent(hub) == SHARDED.keys() - {INDEX}


def weights_sent(hub):
    return {unquote(name) for name, _ in hub.downloads if name.endswith((".safetensors", ".bin"))}


def without_listing(folder, tmp_path):
    """The cache as other tools leave it. It moves, since the library remembers listings by path."""
    cache = shutil.copytree(folder.parents[2], tmp_path / "other", symlinks=True)
    shutil.rmtree(cache / folder.parents[1].name / "trees")
    return cache / folder.relative_to(folder.parents[2])


def fetch_again(folder, revision=None):
    return fetch_model("org/model", revision, with_weights=True, cache=folder.parents[2]).folder


@pytest.fixture
def snapshot(hub, tmp_path):
    hub.files = WHOLE | {"trainer_state.json": b"{ } "}
    return fetch_model("org/model", None, with_weights=True, cache=tmp_path / "cache").folder


@pytest.mark.parametrize("revision", [None, COMMIT])
@pytest.mark.parametrize("listing", ["cached", "on the Hub", "refused"])
def test_a_partial_snapshot_is_completed(hub, snapshot, tmp_path, listing, revision):
    folder = snapshot if listing == "cached" else without_listing(snapshot, tmp_path)
    hub.refused = "/tree/" if listing == "refused" else None
    lost = [name for name in WHOLE if listing != "refused" or "additional" not in name]
    for name in lost:
        (folder / name).unlink()
    assert fetch_again(folder, revision) == folder
    assert {name: (folder / name).read_bytes() for name in WHOLE} == WHOLE


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("is_offline", [True, False], ids=["offline", "the Hub fails"])
def test_a_file_that_cannot_be_fetched_is_named(hub, snapshot, monkeypatch, name, is_offline):
    (snapshot / name).unlink()
    hub.refused = "org/model"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    with pytest.raises(StartupError) as raised:
        fetch_again(snapshot)
    assert f"the cache's org/model lacks {name};" in raised.value.message


def test_a_pinned_commit_without_a_listing_is_found_offline(snapshot, tmp_path, monkeypatch):
    folder = without_listing(snapshot, tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_again(folder, COMMIT) == folder


@pytest.mark.parametrize("name", SMALL)
def test_a_partial_snapshot_that_is_given_as_a_folder_is_refused(snapshot, name):
    (snapshot / "trainer_state.json").unlink()
    assert fetch_model(str(snapshot), None, with_weights=True).folder == snapshot
    (snapshot / name).unlink()
    with pytest.raises(StartupError, match=f"lacks {name}, .*give the Hub id org/model"):
        fetch_model(str(snapshot), None, with_weights=True)


@pytest.mark.parametrize("name", ["config.json", *SMALL])
def test_so_is_a_folder_with_a_broken_link(tmp_path, name):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / name).unlink(missing_ok=True)
    (tmp_path / name).symlink_to("../../blobs/gone")
    with pytest.raises(StartupError, match=f"{name}.*download it again"):
        fetch_model(str(tmp_path), None, with_weights=True)


def test_files_that_nothing_reads_may_be_lacking_offline(snapshot, monkeypatch, caplog):
    (snapshot / "trainer_state.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_again(snapshot) == snapshot
    assert "lacks" not in caplog.text


def test_offline_without_a_listing_the_caches_other_records_tell(
    snapshot, tmp_path, monkeypatch, caplog
):
    folder, name = without_listing(snapshot, tmp_path), "generation_config.json"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_again(folder) == folder
    assert "lacks" not in caplog.text

    (folder / name).resolve().unlink()  # its link shows that the model has it
    with pytest.raises(StartupError, match=f"lacks {name}"):
        fetch_again(folder)

    (folder / name).unlink()
    (folder / "chat_template.jinja").unlink()
    assert fetch_again(folder) == folder
    assert f"lacks {name}, chat_template.jinja, and only the Hub can say" in caplog.text

    (absent := folder.parents[1] / ".no_exist" / COMMIT).mkdir(parents=True)
    (absent / name).touch()
    assert fetch_again(folder) == folder
    assert "lacks chat_template.jinja, and" in caplog.messages[-1]


def test_a_dropped_connection_resumes_and_progress_counts_each_byte_once(
    hub, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 100)
    hub.files = WHOLE | {"one.safetensors": (content := bytes(range(250)) * 4)}
    hub.cuts["one.safetensors"], seen = 300, []
    hub.go_on.set()
    files = fetch_model("org/model", None, with_weights=True, cache=tmp_path, on_status=seen.append)
    assert (files.folder / "one.safetensors").read_bytes() == content
    assert [start for name, start in hub.downloads if name == "one.safetensors"] == [0, 300]
    counts = [status.downloaded_bytes for status in seen]
    assert counts == sorted(set(counts))
    assert (seen[0], seen[-1]) == (("downloading", 0, 1006), ("downloading", 1006, 1006))


def test_a_second_start_keeps_the_files_that_were_finished(hub, tmp_path):
    hub.files, hub.refused, seen = WHOLE, "parts/", []
    with pytest.raises(StartupError):
        fetch_model("org/model", None, with_weights=True, cache=tmp_path)
    hub.refused, hub.downloads = None, []
    fetch_model("org/model", None, with_weights=True, cache=tmp_path, on_status=seen.append)
    assert weights_sent(hub) == {"parts/[2].safetensors"}
    assert seen[0] == ("downloading", 5, 11)


def test_an_adapter_in_the_models_place_is_called_that(hub, fetch):
    hub.files = ADAPTER
    with pytest.raises(StartupError, match=r"it is an adapter.*--lora-adapters"):
        fetch("org/model", None)
