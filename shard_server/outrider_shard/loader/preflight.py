"""Refuses a model by its config, before its weights are downloaded. The launcher calls this.

What needs torch and transformers runs in a process of its own, `preflight_process.py`.
"""

import logging
import subprocess
import sys
from pathlib import Path

from outrider_runtime.config import OutriderConfig, Tier, to_json
from outrider_runtime.errors import StartupError
from outrider_shard.errors import UnsupportedError
from outrider_shard.loader.support import TIER_KINDS, Feature
from outrider_shard.models.float16 import check_float16
from outrider_shard.models.pooling.detection import detect_pooling
from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.models.registry import resolve_model
from outrider_shard.quantization.scheme import read_scheme

log = logging.getLogger(__name__)


def why_not_native(folder: Path, model_tier: str | None) -> str | None:
    """None if its architecture is native. One of its settings may still send it to another tier."""
    if model_tier not in (None, Tier.NATIVE):
        return f"--model-tier is {model_tier}"
    try:
        resolve_model(read_raw_config(folder))
    except UnsupportedError as error:
        return error.message
    return None


def why_one_shard(folder: Path, config: OutriderConfig) -> str | None:
    """Why the launcher should not even try several. None leaves it to the shards to refuse."""
    if (tier := config.model.model_tier) and not Feature.SHARDS.works_for(TIER_KINDS[Tier(tier)]):
        return f"--model-tier is {tier}"
    # Only loading shows whether transformers' code can be split, and with --only-run the other
    # launcher would not learn of it.
    return why_not_native(folder, tier) if config.launcher.only_run else None


def check_servable(folder: Path, config: OutriderConfig) -> None:
    """Takes seconds, except for an unquantized native model, for which some tier will do."""
    check_float16(config.model.dtype, raw_config := read_raw_config(folder))
    detect_pooling(folder, raw_config, config.model)
    is_quantized = read_scheme(folder, raw_config) is not None
    if not (is_quantized or why_not_native(folder, config.model.model_tier)):
        return
    checked = subprocess.run(
        [sys.executable, "-P", "-m", "outrider_shard.loader.preflight_process", str(folder)],
        input=to_json(config).encode(),
        capture_output=True,
    )
    lines = checked.stderr.decode(errors="replace").splitlines() or [""]
    if refusals := [line for line in lines if line.startswith("Error: ")]:
        raise StartupError(refusals[-1].removeprefix("Error: "))
    if checked.returncode:  # the shards will check again
        log.warning("the model could not be checked before its download: %s", lines[-1])
