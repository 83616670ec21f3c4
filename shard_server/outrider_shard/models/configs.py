"""A model's config as transformers reads it: with its defaults, and older spellings translated.

Where torch can be imported, transformers' config classes import much of its modelling code,
torchvision and torch's compiler, which takes up to seven seconds. A native model needs only the
values, so a process without torch can read them while the shard imports torch.
"""

import gc
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from outrider_runtime.errors import StartupError
from outrider_runtime.folders import without_byte_order_marks
from outrider_shard.models.audio.ultravox_config import ultravox_config
from outrider_shard.models.registry import MODEL_TYPE_ALIASES

_IS_CONFIG = "__config__"  # tells a config from a plain dict in the JSON

_prefetched: dict[Path, Future[subprocess.CompletedProcess[bytes]]] = {}
_prefetched_from: dict[Path, bytes] = {}  # config.json as it was then


def prefetch_config(folder: Path) -> None:
    """Starts the process whose answer `read_config` will take for this folder.

    A second call does so only if config.json has changed, as it may while a standby waits.
    """
    with suppress(OSError):  # `read_config` will give the reason
        if _prefetched_from.get(folder) == (content := (folder / "config.json").read_bytes()):
            return
        _prefetched_from[folder] = content
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    thread = ThreadPoolExecutor(1, "config")
    _prefetched[folder] = thread.submit(subprocess.run, command, stdout=subprocess.PIPE)
    thread.shutdown(wait=False)


def read_config(folder: Path) -> Any:
    """A plain `PreTrainedConfig` with the attributes that the model's config class would have."""
    # transformers may print too. If the process failed, reading the config here gives the reason.
    if folder in _prefetched and (process := _prefetched[folder].result()).returncode == 0:
        return json.loads(process.stdout.splitlines()[-1], object_hook=_from_values)
    return json.loads(_config_json(folder), object_hook=_from_values)


def read_transformers_config(folder: Path, *, trust_remote_code: bool = False) -> Any:
    """An instance of the model's config class, which transformers' modelling code needs."""
    from transformers import AutoConfig, PreTrainedConfig

    with config_errors(), without_byte_order_marks(folder) as clean:
        values, _ = PreTrainedConfig.get_config_dict(clean)
        if values.get("model_type") == "ultravox":
            return ultravox_config(values)
        known = MODEL_TYPE_ALIASES.get(values.get("model_type", ""))
        if known and not trust_remote_code:
            return AutoConfig.for_model(**values | {"model_type": known})
        return AutoConfig.from_pretrained(clean, trust_remote_code=trust_remote_code)


@contextmanager
def config_errors(unless: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Reports an exception as a fault of config.json, but for a `StartupError` or `unless`."""
    try:
        yield
    except Exception as error:  # transformers' validators raise many types
        if isinstance(error, (StartupError, *unless)):
            raise
        raise StartupError(f"config.json is not valid: {error}") from error


def _config_json(folder: Path) -> str:
    from transformers import logging

    config, verbosity = read_transformers_config(folder), logging.get_verbosity()
    logging.set_verbosity_error()  # deprecated properties warn when they are read
    try:
        return json.dumps(config, default=_to_values)
    finally:
        logging.set_verbosity(verbosity)


def _to_values(config: Any) -> Any:
    """Its fields, and the aliases, properties and constants that its class adds to the base's."""
    from transformers import PreTrainedConfig

    if not isinstance(config, PreTrainedConfig):
        return list(config) if isinstance(config, set) else str(config).removeprefix("torch.")
    values = {**vars(config), "model_type": config.model_type, _IS_CONFIG: True}
    for name in {*dir(config), *config.attribute_map} - {*dir(PreTrainedConfig), *values}:
        with suppress(Exception):  # a property may not apply to this model
            if not name.startswith("_") and not callable(value := getattr(config, name)):
                values[name] = value
    if values.pop("_heterogeneity_spec", None):
        values["per_layer_config"] = config.to_dict()["per_layer_config"]
    return values


def _from_values(values: dict[str, Any]) -> Any:
    from transformers import PreTrainedConfig

    if not values.pop(_IS_CONFIG, False):
        return values
    overrides = values.pop("per_layer_config", None)
    vars(config := PreTrainedConfig()).update(values)
    config.per_layer_config = overrides
    return config


if __name__ == "__main__":
    gc.disable()  # it only imports, and ends
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python's way to bar an import
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # that torch is missing
    try:
        print(_config_json(Path(sys.argv[1])))
    except (StartupError, KeyboardInterrupt):
        sys.exit(1)
