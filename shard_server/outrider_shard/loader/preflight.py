"""Refuses a model by its config, before its weights are downloaded. The launcher calls this.

What needs torch and transformers runs in a process of its own, `models/check.py`.
"""

import logging
import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outrider_runtime.config import OutriderConfig, Tier
from outrider_runtime.errors import StartupError
from outrider_shard.errors import UnsupportedError
from outrider_shard.models.float16 import check_float16
from outrider_shard.models.raw_config import read_raw_config
from outrider_shard.models.registry import resolve_architecture
from outrider_shard.quantization.scheme import read_scheme

log = logging.getLogger(__name__)


def why_not_native(folder: Path, model_tier: str | None) -> str | None:
    """None if its family is native. One of its settings may still send it to another tier."""
    if model_tier not in (None, Tier.NATIVE):
        return f"--model-tier is {model_tier}"
    try:
        resolve_architecture(read_raw_config(folder))
    except UnsupportedError as error:
        return error.message
    return None


def check_servable(folder: Path, options: Mapping[str, Any]) -> None:
    """It takes seconds, but for a native family that any tier could serve."""
    config = OutriderConfig.of(
        **{name: options[name] for name in options.keys() & OutriderConfig().by_flag().keys()}
    )
    shards = options.get("num_shard") or (2 if options.get("sharded") else 1)  # at the least
    stages = options.get("pipeline_parallel_size") or 1
    check_float16(config.model.dtype, hf_config := read_raw_config(folder))
    is_quantized = read_scheme(folder, hf_config) is not None
    if not (is_quantized or why_not_native(folder, config.model.model_tier)):
        return
    checked = subprocess.run(
        [sys.executable, "-P", "-m", "outrider_shard.loader.preflight_process"],
        input=pickle.dumps((folder, config, shards, stages)),
        capture_output=True,
    )
    lines = checked.stderr.decode(errors="replace").splitlines() or [""]
    if refusals := [line for line in lines if line.startswith("Error: ")]:
        raise StartupError(refusals[-1].removeprefix("Error: "))
    if checked.returncode:  # the shards have the last word
        log.warning("the model could not be checked before its download: %s", lines[-1])
