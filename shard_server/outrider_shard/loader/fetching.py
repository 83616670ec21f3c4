"""All the files that a command's options name. The launcher calls this, so it imports no torch."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from outrider_runtime.config import LoRASource, OutriderConfig
from outrider_runtime.errors import StartupError
from outrider_shard.loader.download import ModelFiles, fetch_model, in_hub_cache
from outrider_shard.loader.preflight import check_servable, why_not_native
from outrider_shard.lora.sources import CONFIG_FILE, fetch_adapter, naming
from outrider_shard.models.configs import prefetch_config
from outrider_shard.weights.progress import OnStatus

log = logging.getLogger(__name__)


def fetch_base(
    options: Mapping[str, Any],
    *,
    for_shards: bool = True,
    before_download: Callable[[ModelFiles], None] = lambda _: None,
    on_status: OnStatus = lambda _: None,
) -> ModelFiles:
    """`before_download` is as for `fetch_model`."""

    def check(files: ModelFiles) -> None:
        before_download(files)
        check_servable(files.folder, options)

    needs_weights = for_shards and options["load_format"] != "dummy"
    return fetch_model(
        options["model_id"],
        options["revision"],
        with_weights=needs_weights and not options["weights_cache_override"],
        cache=options.get("huggingface_hub_cache"),
        trusted=options["trust_remote_code"],
        quantize=options["quantize"] if needs_weights else None,
        before_download=check,
        on_status=on_status,
    )


def fetch_draft(options: Mapping[str, Any], on_status: OnStatus = lambda _: None) -> str | None:
    """Its folder."""
    if not (asked := options["draft_model"]):
        return None
    if options["speculate"] == 0:
        log.warning("--draft-model has no effect with --speculate 0")
        return None
    model_id, _, revision = (asked, "", "") if os.path.isdir(asked) else asked.partition("@")
    own = {"model_id": model_id, "revision": revision or None}
    try:
        unused = dict.fromkeys(["weights_cache_override", "quantize", "model_tier", "dtype"])
        options = {**options, **own, **unused}
        return str(fetch_base(options, before_download=_check_draft, on_status=on_status).folder)
    except StartupError as error:
        raise StartupError(f"--draft-model: {error.message}") from error


def prefetch_configs(folder: Path, config: OutriderConfig) -> None:
    """Starts to read the native models' configs. Call it before torch is imported, to overlap."""
    if not why_not_native(folder, config.model.model_tier):
        prefetch_config(folder)
    if config.speculative.draft_model:
        prefetch_config(Path(config.speculative.draft_model))


def _check_draft(files: ModelFiles) -> None:
    if reason := why_not_native(files.folder, None):
        raise StartupError(reason)


def fetch_adapters(options: Mapping[str, Any]) -> tuple[LoRASource, ...]:
    """With their folders."""
    fetched = []
    for named in options["lora_adapters"]:
        with naming(named):
            folder = fetch_adapter(named.source, options["huggingface_hub_cache"])
        fetched.append(LoRASource(named.name, str(folder)))
    _check_adapter_beside_weights(options["model_id"], fetched)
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
