"""Finds a model's task from its folder and the flags. It imports no torch."""

import re
from pathlib import Path
from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import ModelConfig
from outrider_runtime.errors import StartupError
from outrider_shard.models.pooling.config import (
    ClassifierHead,
    LogitScore,
    Normalize,
    PoolingConfig,
)
from outrider_shard.models.pooling.sentence_transformers import (
    has_modules,
    read_sentence_transformer,
    score_activation,
)
from outrider_shard.models.raw_config import generates, unsupported
from outrider_shard.models.registry import DUAL_ENCODERS
from outrider_shard.weights.files import read_json

_EMBED, _CLASSIFY = pb.PoolingInfo.TASK_EMBED, pb.PoolingInfo.TASK_CLASSIFY
_TASKS = {"embed": _EMBED, "classify": _CLASSIFY}
_MODES = {"cls": "cls", "mean": "mean", "last-token": "lasttoken"}
_OTHER_HEAD = re.compile("For(?!SequenceClass|MaskedLM|PreTraining|CausalLM|ConditionalGen)[A-Z]")
# The prompt that Qwen3-Reranker was trained with. The first message may be an instruction.
_QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "{% if messages[-1].role != 'document' %}"
    "{{ raise_exception('this reranker takes a query and a document') }}{% endif %}"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


def detect_pooling(folder: Path, raw: dict[str, Any], flags: ModelConfig) -> PoolingConfig | None:
    """None if the model is to generate. `raw` is the content of config.json."""
    wanted = _TASKS.get(flags.convert)
    is_asked = bool(wanted or flags.pooling or flags.runner == "pooling")
    if flags.runner == "generate":
        if is_asked:
            raise StartupError("--runner generate does not go with --convert or --pooling")
        if not generates(raw):
            raise unsupported(_architecture(raw), "it does not generate text (--runner generate)")
        return None
    if generates(raw) and not (is_asked or has_modules(folder)):
        return None
    config, activation = read_sentence_transformer(folder) if has_modules(folder) else (None, None)
    if config is None or wanted not in (None, config.info.task):
        config, activation = _from_architecture(folder, raw, wanted), None
    if raw.get("model_type") in DUAL_ENCODERS:
        if flags.pooling:
            raise StartupError(f"--pooling: {_architecture(raw)} pools as it was trained")
        # Each of a sequence's tokens carries the vector.
        config = PoolingConfig(pb.PoolingInfo(task=_EMBED, modes=["cls"]), [Normalize()])
    if flags.pooling:
        if config.has(ClassifierHead) or config.has(LogitScore):
            raise StartupError("--pooling is for embedders; a classifier pools as it was trained")
        config.info.modes[:] = [_MODES[flags.pooling]]
    if config.info.task == _CLASSIFY:
        _describe_classifier(config, raw, activation)
    elif config.stages and isinstance(config.stages[-1], Normalize):  # a request may turn it off
        config.stages.pop()
        config.info.activation = pb.PoolingInfo.ACTIVATION_NORMALIZE
    return config


def _architecture(raw: dict[str, Any]) -> str:
    return str((raw.get("architectures") or [raw.get("model_type")])[0])


def _from_architecture(
    folder: Path, raw: dict[str, Any], wanted: "pb.PoolingInfo.Task | None"
) -> PoolingConfig:
    """Without `modes`, which the loader chooses once it knows whether attention is causal."""
    name = _architecture(raw)
    has_head = name.endswith("ForSequenceClassification")
    config = PoolingConfig(pb.PoolingInfo(task=wanted or (_CLASSIFY if has_head else _EMBED)))
    if wanted is None and _OTHER_HEAD.search(name):
        raise unsupported(name, "its head is for another task (--convert embed leaves it out)")
    if config.info.task == _EMBED:
        return config
    if has_head:
        config.stages.append(ClassifierHead())
    elif name == "Qwen3ForCausalLM":
        config.stages.append(LogitScore(*(_token_id(folder, word) for word in ("yes", "no"))))
        config.info.uses_chat_template, config.info.chat_template = True, _QWEN3_RERANKER
    else:
        raise StartupError(
            f"--convert classify needs a ...ForSequenceClassification checkpoint or "
            f"Qwen3-Reranker, and this is a {name}"
        )
    return config


def _token_id(folder: Path, token: str) -> int:
    vocabulary = read_json(folder / "tokenizer.json").get("model", {}).get("vocab")
    if not isinstance(vocabulary, dict) or token not in vocabulary:
        raise StartupError(f"tokenizer.json has no token {token!r}, which a reranker is scored on")
    return int(vocabulary[token])


def _describe_classifier(config: PoolingConfig, raw: dict[str, Any], named: str | None) -> None:
    """The labels, and the activation: the files', or else that of transformers' pipeline."""
    info, problem = config.info, raw.get("problem_type")
    sizes = [getattr(stage, "out_features", 0) for stage in config.stages]
    count = next(filter(None, reversed(sizes)), 1)
    if config.has(ClassifierHead):
        count = len(raw.get("id2label") or ()) or raw.get("num_labels") or 2
    names = raw.get("id2label") if config.has(ClassifierHead) else None
    info.labels.extend(str((names or {}).get(str(i), f"LABEL_{i}")) for i in range(count))
    named = named or (raw.get("sentence_transformers") or {}).get("activation_fn")
    if named := named or raw.get("sbert_ce_default_activation_function"):
        info.activation = score_activation(named)
    elif problem == "regression":
        info.is_regression = True
    elif count == 1 or problem == "multi_label_classification":
        info.activation = pb.PoolingInfo.ACTIVATION_SIGMOID
    else:
        info.activation = pb.PoolingInfo.ACTIVATION_SOFTMAX
