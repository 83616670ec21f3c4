"""Loads a model that pools: an encoder or a native decoder, and what follows its layers."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import Tier
from outrider_runtime.errors import StartupError
from outrider_runtime.folders import image_processor_file
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.norm import Normed
from outrider_shard.loader.assembly import assemble
from outrider_shard.loader.encoders import check_encoder, load_encoder
from outrider_shard.loader.native import build_native, load_native
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.encoder import Encoder
from outrider_shard.models.model import LoadedModel
from outrider_shard.models.pooling import config as stages
from outrider_shard.models.pooling.config import PoolingConfig
from outrider_shard.models.pooling.pooler import Pooler, StageFunction
from outrider_shard.models.raw_config import generates
from outrider_shard.models.registry import is_encoder
from outrider_shard.models.source import ModelSource
from outrider_shard.models.vision.loading import Vision
from outrider_shard.quantization.methods import QuantMethod
from outrider_shard.weights.readers import Checkpoint, RandomWeights, Weights

log = logging.getLogger(__name__)


def load_pooling_model(source: ModelSource, config: PoolingConfig) -> LoadedModel:
    flags, raw, info = source.config.speculative, source.raw_config, config.info
    if flags.speculate or flags.draft_model or flags.speculative_method:
        raise StartupError("a model that pools generates no tokens, so it cannot have drafts")
    model = _load_network(source, config)
    network = model.decoder
    assert isinstance(network, Encoder | CausalLM)
    width = network.hidden_size
    if isinstance(network, Encoder):
        info.is_encoder, info.token_types = True, network.token_types
        if network.required_token_id is not None:
            info.required_token_id = network.required_token_id
        info.padded_tokens = network.padded_tokens
        if network.vision_info and image_processor_file(source.folder):
            model = replace(model, vision=Vision(None, network.vision_info))
    else:
        pad_id = (raw.get("text_config") or {}).get("pad_token_id", raw.get("pad_token_id"))
        if config.has(stages.ClassifierHead) and isinstance(pad_id, int) and pad_id >= 0:
            info.pad_token_id = pad_id
    if not info.modes:
        _choose_mode(config, model, is_causal=generates(raw) or not info.is_encoder)
    size, functions = width * len(info.modes), []
    for stage in config.stages:
        function, size = _load_stage(stage, size, model, source, info)
        functions.append(function)
    info.output_size = size
    log.info(
        "task: %s, with %d values for an input; pooling: %s",
        "embed" if info.task == info.TASK_EMBED else "classify",
        size,
        ", ".join(info.modes),
    )
    is_invariant = source.config.kernel.deterministic
    return replace(model, pooler=Pooler(info, functions, width, is_invariant=is_invariant))


def check_pooling_model(source: ModelSource, config: PoolingConfig) -> None:
    """Raises what `load_pooling_model` would of its network before it reads a weight."""
    if not _is_native_decoder(source, config):
        check_encoder(source, has_head=config.has(stages.ClassifierHead))


def _load_network(source: ModelSource, config: PoolingConfig) -> LoadedModel:
    if not _is_native_decoder(source, config):
        return load_encoder(source, has_head=config.has(stages.ClassifierHead))
    dtype = source.dtype(uses_our_gemms=True)
    network = load_native(source, dtype, with_lm_head=config.has(stages.LogitScore))
    return assemble(network, source, dtype, Tier.NATIVE, "a native family")


def _is_native_decoder(source: ModelSource, config: PoolingConfig) -> bool:
    """Any other decoder runs as encoders do, on whole sequences."""
    forced = source.config.model.model_tier
    reason = f"--model-tier is {forced}" if forced else "it is an encoder"
    if forced in (None, Tier.NATIVE) and not is_encoder(source.raw_config):
        try:
            _check_has_no_own_code(source)
            if build_native(source, torch.float32, QuantMethod())[1].traits.is_encoder_decoder:
                raise UnsupportedError("it is an encoder-decoder")
            return True
        except UnsupportedError as error:
            if forced:
                raise StartupError(f"--model-tier {forced}: {error.message}") from error
            reason = error.message
    if config.has(stages.LogitScore):
        raise StartupError(f"a reranker that scores by logits must be a native decoder: {reason}")
    return False


def _check_has_no_own_code(source: ModelSource) -> None:
    """Embedders with code of their own mostly have it to let a decoder's tokens attend ahead."""
    flags = source.config.model
    has_code = "AutoModel" in (source.raw_config.get("auto_map") or ())
    if has_code and not flags.model_tier and flags.convert not in ("embed", "classify"):
        raise UnsupportedError("the model has code of its own")


def _choose_mode(config: PoolingConfig, model: LoadedModel, *, is_causal: bool) -> None:
    """For a folder that does not say."""
    info = config.info
    if isinstance(model.decoder, Encoder) and config.has(stages.ClassifierHead):
        info.modes.append(model.decoder.head_pooling)
        return
    info.modes.append("lasttoken" if is_causal else "mean")
    if info.task == info.TASK_EMBED:
        log.warning("the model has no modules.json to say how it pools; --pooling chooses that")
        if is_causal:
            info.activation = info.ACTIVATION_NORMALIZE


def _load_stage(
    stage: stages.Stage, size: int, model: LoadedModel, source: ModelSource, info: pb.PoolingInfo
) -> tuple[StageFunction, int]:
    """For float32 vectors of this `size`. Also gives the size of its results."""
    match stage:
        case stages.Normalize():
            return functional.normalize, size
        case stages.Truncate(kept):
            return (lambda x: x[:, :kept]), min(size, kept)
        case stages.LayerNorm(path):
            weights = _weights(source, path)
            gains, shifts = (weights.read(f"norm.{name}", (size,)) for name in ("weight", "bias"))
            return (lambda x: functional.layer_norm(x, (size,), gains, shifts)), size
        case stages.Dense():
            return _dense(stage, size, _weights(source, stage.path)), stage.out_features
        case stages.LogitScore():
            if not all(0 <= (token_id or 0) < model.traits.vocab_size for token_id in stage):
                raise StartupError("the LogitScore module names a token that the model lacks")
            return partial(_logit_score, stage, model), 1
    labels = len(info.labels)
    if isinstance(model.decoder, Encoder):
        return model.decoder.head, labels
    weights = source.checkpoint(torch.float32) or RandomWeights(source.device, torch.float32)
    bias = weights.read("score.bias", (labels,)) if "score.bias" in weights else None
    matrix = weights.read("score.weight", (labels, size))
    return partial(functional.linear, weight=matrix, bias=bias), labels


def _weights(source: ModelSource, path: str) -> Weights:
    flags = source.config.model
    if flags.load_format == "dummy":
        return RandomWeights(source.device, torch.float32)
    folder = source.weights_folder / path
    return Checkpoint(folder, source.device, torch.float32, trusted=flags.trust_remote_code)


def _dense(dense: stages.Dense, size: int, weights: Weights) -> StageFunction:
    if dense.in_features != size:
        raise StartupError(f"{dense.path} takes {dense.in_features} values, and would get {size}")
    shape = dense.out_features, size
    matrix, activation = weights.read("linear.weight", shape), getattr(torch.nn, dense.activation)()
    bias = weights.read("linear.bias", shape[:1]) if dense.bias else None
    is_projected = dense.has_residual and dense.out_features != size
    residual = weights.read("residual.weight", shape) if is_projected else None

    def apply(x: Tensor) -> Tensor:
        y: Tensor = activation(functional.linear(x, matrix, bias))
        if not dense.has_residual:
            return y
        return y + (x if residual is None else functional.linear(x, residual))

    return apply


def _logit_score(score: stages.LogitScore, model: LoadedModel, normed: Tensor) -> Tensor:
    assert isinstance(model.decoder, CausalLM) and model.decoder.lm_head
    logits = model.decoder.lm_head(Normed(normed.to(model.dtype)))
    true = logits[:, score.true_token_id, None].float()
    return true if score.false_token_id is None else true - logits[:, score.false_token_id, None]
