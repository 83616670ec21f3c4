"""Downloads the model, draft model and adapters. The launcher calls this: it imports no torch."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from outrider_runtime.config import LoRASource, OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.loader.download import ModelFiles, fetch_model, in_hub_cache
from outrider_shard.loader.preflight import check_servable, why_not_native
from outrider_shard.loader.ultravox import join_folders, text_model_of
from outrider_shard.lora.sources import CONFIG_FILE, fetch_adapter, naming
from outrider_shard.models.drafters.kinds import HeadKind, head_kind
from outrider_shard.models.raw_config import generates, read_raw_config
from outrider_shard.weights.progress import OnStatus

log = logging.getLogger(__name__)


def fetch_target(
    config: OutriderConfig,
    *,
    for_shards: bool = True,
    before_download: Callable[[ModelFiles], None] = lambda _: None,
    on_status: OnStatus = lambda _: None,
) -> tuple[OutriderConfig, ModelFiles]:
    """The model to serve, as `fetch_base` gives it, and the config to serve it with.

    As in TGI, the model may be Medusa's heads. Their base model is then served, and they draft.
    """

    def check(files: ModelFiles) -> None:
        if _kind_of_target(config, files) is None:
            before_download(files)

    files = fetch_base(config, for_shards=for_shards, before_download=check, on_status=on_status)
    if _kind_of_target(config, files) is None:
        return config, files
    heads = f"{config.model.model_id}@{files.commit}" if files.commit else str(files.folder)
    base = read_raw_config(files.folder)["base_model_name_or_path"]
    if not (base and isinstance(base, str)):
        raise StartupError(f"config.json is not valid: it has {base!r} for base_model_name_or_path")
    log.info("%s holds Medusa heads for %s, which is served", config.model.model_id, base)
    is_unused = config.speculative.speculate == 0 or config.speculative.speculative_method
    draft_model = None if is_unused else heads
    config = config.replacing(model_id=base, revision=None, draft_model=draft_model)
    if for_shards:
        config = config.replacing(draft_model=fetch_draft(config, on_status))
    files = fetch_base(config, for_shards=for_shards, before_download=check, on_status=on_status)
    if head_kind(read_raw_config(files.folder)):
        raise StartupError(f"the base model of the Medusa heads, {base}, is a draft head too")
    return config, files


def _kind_of_target(config: OutriderConfig, files: ModelFiles) -> HeadKind | None:
    """None or Medusa: other heads do not name their model."""
    kind, name = head_kind(read_raw_config(files.folder)), config.model.model_id
    if kind not in (None, HeadKind.MEDUSA):
        raise StartupError(
            f"{name} is a draft head ({kind}); give it as --draft-model, and the model that it "
            "drafts for as --model-id"
        )
    if kind and config.speculative.draft_model:
        raise StartupError(f"{name} holds Medusa heads, so there cannot also be a --draft-model")
    return kind


def fetch_base(
    config: OutriderConfig,
    *,
    for_shards: bool = True,
    before_download: Callable[[ModelFiles], None] = lambda _: None,
    on_status: OnStatus = lambda _: None,
) -> ModelFiles:
    """The model, with weights only `for_shards`. `before_download` is as for `fetch_model`."""

    def check(files: ModelFiles) -> None:
        if text_model_of(read_raw_config(files.folder)):  # the folder is not yet the model's
            return
        before_download(files)
        if not head_kind(read_raw_config(files.folder)):
            check_servable(files.folder, config)

    model = config.model
    needs_weights = for_shards and model.load_format != "dummy"
    with_weights = needs_weights and not model.weights_cache_override
    fetch = partial(
        fetch_model,
        with_weights=with_weights,
        cache=model.huggingface_hub_cache,
        trusted=model.trust_remote_code,
        quantize=model.quantize if needs_weights else None,
        with_mtp_head=config.speculative.may_use_mtp_head,
        on_status=on_status,
    )
    files = fetch(model.model_id, model.revision, before_download=check)
    if not (text_model := text_model_of(read_raw_config(files.folder))):
        return files
    log.info("%s holds an audio tower for %s, which is fetched too", model.model_id, text_model)
    text_folder = fetch(text_model, None).folder
    return files._replace(folder=join_folders(files.folder, text_folder, with_weights=with_weights))


def fetch_draft(config: OutriderConfig, on_status: OnStatus = lambda _: None) -> str | None:
    """The folder of the draft model or head, if there is to be one."""
    if not (name := config.speculative.draft_model):
        return None
    if config.speculative.speculate == 0:
        log.warning("--draft-model has no effect with --speculate 0")
        return None
    model_id, _, revision = (name, "", "") if os.path.isdir(name) else name.partition("@")
    unused = dict.fromkeys(["weights_cache_override", "quantize", "model_tier", "dtype"])
    config = config.replacing(model_id=model_id, revision=revision or None, **unused)
    try:
        return str(fetch_base(config, before_download=_check_draft, on_status=on_status).folder)
    except StartupError as error:
        raise StartupError(f"--draft-model: {error.message}") from error


def _check_draft(files: ModelFiles) -> None:
    if head_kind(read_raw_config(files.folder)):
        return
    if not generates(read_raw_config(files.folder)):
        raise StartupError("it does not generate text")
    if reason := why_not_native(files.folder, None):
        raise StartupError(reason)


def fetch_adapters(config: OutriderConfig) -> tuple[LoRASource, ...]:
    """Those of --lora-adapters, each with its local folder as its source."""
    fetched = []
    for named in config.lora.lora_adapters:
        with naming(named):
            folder = fetch_adapter(named.source, config.model.huggingface_hub_cache)
        fetched.append(LoRASource(named.name, str(folder)))
    _check_adapter_beside_weights(config.model.model_id, fetched)
    return tuple(fetched)


def _check_adapter_beside_weights(model_id: str, adapters: list[LoRASource]) -> None:
    """transformers applies it to a local folder's weights. Nothing says if they already hold it."""
    folder = Path(os.path.expanduser(model_id)).resolve()
    has_both = (folder / "config.json").exists() and (folder / CONFIG_FILE).exists()
    if not (has_both and any(folder.glob("adapter_model.*"))) or in_hub_cache(folder):
        return
    if all(named.source != str(folder) for named in adapters):
        raise StartupError(
            f"{model_id} has both a model and a LoRA adapter; to serve the adapter, add "
            f"--lora-adapters NAME={model_id}, or if the weights already hold it, "
            f"move {CONFIG_FILE} out of the folder"
        )
