"""Has a shard's configs read in other processes, while it imports torch."""

from pathlib import Path

from outrider_runtime.config import OutriderConfig
from outrider_shard.loader.preflight import why_not_native
from outrider_shard.models.configs import prefetch_config


def prefetch_configs(folder: Path, config: OutriderConfig) -> None:
    """Those of the model and its drafter. Call it before torch is imported, so the two overlap."""
    if not why_not_native(folder, config.model.model_tier):
        prefetch_config(folder)
    if config.speculative.draft_model:
        prefetch_config(Path(config.speculative.draft_model))
