"""The log, as text or as JSON. A record's `fields` are data, and follow its message."""

import json
import logging
import re
from datetime import UTC, datetime

from huggingface_hub.utils.logging import get_logger as get_hub_logger

from outrider_runtime.config import ObservabilityConfig

_OURS = ("launcher", "outrider_runtime", "outrider_router", "outrider_shard")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f"{key}={_word(value)}" for key, value in getattr(record, "fields", {}).items())
        return " ".join([super().formatMessage(record), *pairs])


def _word(value: object) -> str:
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./:-]+", value, re.ASCII)
    return str(value) if is_plain else json.dumps(value)


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "level": record.levelname,
            "process": self._process,
            "target": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start_logging(process: str, config: ObservabilityConfig) -> None:
    handler = logging.StreamHandler()
    text = f"%(asctime)s %(levelname)s {process}: %(message)s"
    handler.setFormatter(_Json(process) if config.json_output else _Text(text))
    logging.basicConfig(handlers=[handler])
    get_hub_logger().handlers.clear()  # the one that its import adds repeats lines as plain text
    logging.captureWarnings(True)
    for name in _OURS:
        logging.getLogger(name).setLevel(config.log_level)
