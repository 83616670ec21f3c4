"""Reads the files that sentence-transformers saves beside a model, in any version's layout."""

import os
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import msgspec

from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError
from outrider_runtime.folders import read_text
from outrider_shard.models.pooling.config import (
    MODE_KEYS,
    ClassifierHead,
    Dense,
    LayerNorm,
    LogitScore,
    Normalize,
    PoolingConfig,
    Stage,
    Truncate,
)

_Content = TypeVar("_Content")

MODULES_FILE = "modules.json"
_WITH_WEIGHTS = ("Dense", "LayerNorm")
_WITH_CONFIG = (*_WITH_WEIGHTS, "Pooling", "LogitScore")
_IMPLEMENTED = (*_WITH_CONFIG, "Transformer", "Normalize", "Dropout")
_TRANSFORMER_FAMILIES = (
    *("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"),
)
_DENSE_ACTIVATIONS = ("Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU")
_SCORE_ACTIVATIONS = {
    "Identity": pb.PoolingInfo.ACTIVATION_NONE,
    "Sigmoid": pb.PoolingInfo.ACTIVATION_SIGMOID,
    "Softmax": pb.PoolingInfo.ACTIVATION_SOFTMAX,
    "Tanh": pb.PoolingInfo.ACTIVATION_TANH,
}
# The lengths are followed. The rest change no result here, where nothing is padded or cut unasked.
_KNOWN_OVERRIDES = {
    *("max_length", "model_max_length", "trust_remote_code", "truncation", "return_tensors"),
    *("padding", "padding_side", "pad_to_multiple_of"),
}
_OUTPUT_OF_TASK = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
}


class ModuleEntry(msgspec.Struct):
    """A line of modules.json."""

    type: str
    path: str = ""

    @property
    def name(self) -> str:
        return self.type.rpartition(".")[2]

    @property
    def has_config(self) -> bool:
        return self.name in _WITH_CONFIG

    @property
    def has_weights(self) -> bool:
        return self.name in _WITH_WEIGHTS


class _ModelFile(msgspec.Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: int | None = None


class _TransformerFile(msgspec.Struct):
    transformer_task: str = "feature-extraction"
    max_seq_length: int | None = None
    do_lower_case: bool = False
    modality_config: dict[str, dict[str, Any]] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}
    config_args: dict[str, Any] = {}
    config_kwargs: dict[str, Any] = {}
    tokenizer_args: dict[str, Any] = {}
    processor_kwargs: dict[str, Any] = {}


class _DenseFile(msgspec.Struct):
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: str = "sentence_embedding"


class _PoolingFile(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _LogitScoreFile(msgspec.Struct):
    true_token_id: int
    false_token_id: int | None = None


def has_modules(folder: Path) -> bool:
    return os.path.lexists(folder / MODULES_FILE)


def read_modules(folder: Path) -> list[ModuleEntry]:
    """Those after the transformer. It refuses any that is not implemented."""
    if not has_modules(folder):
        return []
    modules = _read(folder / MODULES_FILE, list[ModuleEntry])
    for module in modules:
        if not module.type.startswith("sentence_transformers.") or module.name not in _IMPLEMENTED:
            raise _not_implemented(MODULES_FILE, f"the module {module.type}")
        if (path := PurePosixPath(module.path)).is_absolute() or ".." in path.parts:
            raise StartupError(f"{MODULES_FILE} names {module.path!r}, which is outside the model")
    places = [(i, one.path) for i, one in enumerate(modules) if one.name == "Transformer"]
    if places != [(0, "")]:
        raise StartupError(
            f"{MODULES_FILE} must begin with its only Transformer, which is in the model's own "
            "folder; load the model in sentence-transformers, and save it again"
        )
    return modules[1:]


def read_sentence_transformer(folder: Path) -> tuple[PoolingConfig, str | None]:
    """For a folder that `has_modules`. Also gives the class of a cross-encoder's activation."""
    modules = read_modules(folder)
    model = _read(folder / "config_sentence_transformers.json", _ModelFile, optional=True)
    tasks = {
        "SentenceTransformer": pb.PoolingInfo.TASK_EMBED,
        "CrossEncoder": pb.PoolingInfo.TASK_CLASSIFY,
    }
    if model.model_type not in tasks:
        raise _not_implemented("config_sentence_transformers.json", f"a {model.model_type}")
    if model.default_prompt_name and model.default_prompt_name not in model.prompts:
        raise StartupError(
            f"config_sentence_transformers.json has no prompt {model.default_prompt_name!r}, "
            "which is its default"
        )
    prompts = {name: text or "" for name, text in model.prompts.items()}
    info = pb.PoolingInfo(
        task=tasks[model.model_type], prompts=prompts, default_prompt_name=model.default_prompt_name
    )
    config = PoolingConfig(info)
    task = _read_transformer(folder, info)
    first = {"feature-extraction": "Pooling", "text-generation": "LogitScore"}.get(task)
    places = [(i, m.name) for i, m in enumerate(modules) if m.name in ("Pooling", "LogitScore")]
    if places != ([(0, first)] if first else []):
        names = ", ".join(module.name for module in modules) or "nothing"
        raise _not_implemented(MODULES_FILE, f"{names} after a Transformer for {task}")
    if first is None:
        config.stages.append(ClassifierHead())
    for module in modules:
        if module.name == "Pooling":
            _read_pooling(folder / module.path / "config.json", info)
        elif module.name != "Dropout":
            config.stages.append(_stage(folder, module))
    if model.truncate_dim:
        config.stages.append(Truncate(model.truncate_dim))
    return config, model.activation_fn


def score_activation(path: str) -> "pb.PoolingInfo.Activation":
    """From the full name of its class."""
    return _SCORE_ACTIVATIONS[_torch_class(path, _SCORE_ACTIVATIONS, "the cross-encoder")]


def _read_transformer(folder: Path, info: pb.PoolingInfo) -> str:
    """Fills in how inputs are tokenized, and returns the transformer's task."""
    paths = [folder / f"sentence_{family}_config.json" for family in _TRANSFORMER_FAMILIES]
    path = next(filter(os.path.lexists, paths), paths[0])
    settings = _read(path, _TransformerFile, optional=True)
    if (output := _OUTPUT_OF_TASK.get(settings.transformer_task)) is None:
        raise _not_implemented(path.name, f"the task {settings.transformer_task}")
    modality = settings.modality_config.get("message") or settings.modality_config.get("text") or {}
    if (found := modality.get("method_output_name", output)) != output:
        raise _not_implemented(path.name, f"the output {found}")
    loading = settings.tokenizer_args | settings.processor_kwargs
    calling = settings.processing_kwargs.get("text", {}) | settings.processing_kwargs.get(
        "common", {}
    )
    overrides = settings.config_args | settings.config_kwargs | loading | calling
    if unknown := overrides.keys() - _KNOWN_OVERRIDES:
        raise _not_implemented(path.name, f"an override of {min(unknown)}")
    template = settings.processing_kwargs.get("chat_template", {})
    if others := template.keys() - {"add_generation_prompt", "restore_suffix"}:
        raise _not_implemented(path.name, f"{min(others)} for the chat template")
    length = calling.get("max_length", loading.get("model_max_length", settings.max_seq_length))
    info.max_tokens = length if isinstance(length, int) and 0 < length < 2**32 else 0
    info.lower_case = settings.do_lower_case
    info.uses_chat_template = "message" in settings.modality_config
    info.adds_generation_prompt = bool(template.get("add_generation_prompt"))
    return settings.transformer_task


def _read_pooling(path: Path, info: pb.PoolingInfo) -> None:
    settings, keys = _read(path, _PoolingFile), _read(path, dict[str, Any])
    modes = settings.pooling_mode or [mode for mode, key in MODE_KEYS.items() if keys.get(key)]
    info.modes.extend([modes] if isinstance(modes, str) else modes or ["mean"])
    if unknown := set(info.modes) - MODE_KEYS.keys():
        raise _not_implemented(path, f"the pooling mode {min(unknown)}")
    info.excludes_prompt = not settings.include_prompt


def _stage(folder: Path, module: ModuleEntry) -> Stage:
    path = folder / module.path / "config.json"
    if module.name == "Normalize":
        return Normalize()
    if module.name == "LayerNorm":
        return LayerNorm(module.path)
    if module.name == "LogitScore":
        return LogitScore(*msgspec.structs.astuple(_read(path, _LogitScoreFile)))
    dense = _read(path, _DenseFile)
    if dense.module_input_name not in ("sentence_embedding", "scores"):
        raise _not_implemented(path, f"a Dense module on {dense.module_input_name}")
    activation = _torch_class(dense.activation_function, _DENSE_ACTIVATIONS, path)
    sizes = dense.in_features, dense.out_features
    return Dense(module.path, *sizes, dense.bias, activation, dense.use_residual)


def _torch_class(path: str, known: Any, holder: object) -> str:
    if not path.startswith("torch.nn.") or (name := path.rpartition(".")[2]) not in known:
        raise _not_implemented(holder, f"the activation {path}")
    return name


def _read(path: Path, kind: type[_Content], *, optional: bool = False) -> _Content:
    if optional and not os.path.lexists(path):
        return kind()
    try:
        return msgspec.json.decode(read_text(path), type=kind)
    except msgspec.DecodeError as error:
        raise StartupError(
            f"{path} is not valid ({error}); correct it, or download it again"
        ) from None


def _not_implemented(holder: object, what: str) -> StartupError:
    return StartupError(f"{holder} has {what}, which is not implemented")
