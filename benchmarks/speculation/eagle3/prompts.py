"""The prompts that the head is trained on, and those that it is measured on."""

import random
import tomllib
from pathlib import Path
from typing import Literal

ANSWER_TOKENS = 160  # at most


def prompts(split: Literal["training", "held_out"]) -> list[str]:
    """In a fixed, shuffled order. The splits share no template and no topic."""
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    texts = [
        template.format(topic.strip())
        for table in tables[split].values()
        for template in table["templates"].strip().splitlines()
        for topic in table["topics"].split(",")
    ]
    random.Random(0).shuffle(texts)
    return texts
