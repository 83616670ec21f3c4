"""Puts a router together: the replicas that it finds, and the routes in front of them."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from starlette.types import ASGIApp

from outrider_proto import generate_pb2 as pb
from outrider_router.api.admin.info import describe
from outrider_router.api.app import create_app
from outrider_router.api.app_state import AppState
from outrider_router.api.model_defaults import ModelDefaults
from outrider_router.engine.async_engine import AsyncEngine
from outrider_router.engine.client import EngineClient
from outrider_router.engine.image_sender import Decoder
from outrider_router.engine.replica import Replica
from outrider_router.engine.replica_pool import ReplicaPool
from outrider_router.engine.request_limiter import RequestLimiter
from outrider_router.inputs.chat.content import ImagePlaceholders
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.structured_output.checker import GrammarChecker
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.shard_client.client import ShardClient
from outrider_router.shard_client.limits import Limits, final_limits, warmup_request
from outrider_router.shard_client.warmup import WarmupResult, warm_up_again, warm_up_first
from outrider_router.telemetry import metrics
from outrider_runtime.config import OutriderConfig

if TYPE_CHECKING:
    from outrider_router.inputs.media.processor import MultimodalProcessor

log = logging.getLogger(__name__)


class ModelLocation(NamedTuple):
    folder: Path
    name: str
    commit: str | None
    is_trusted: bool


class EngineInfo(NamedTuple):
    """What is known once the shards are warm."""

    info: pb.InfoResponse
    asked: pb.WarmupRequest
    limits: Limits


class Frontend(NamedTuple):
    app: ASGIApp
    engine: AsyncEngine
    close: Callable[[], Awaitable[None]]


class Builder:
    def __init__(self, model: ModelLocation, config: OutriderConfig) -> None:
        """This takes seconds. A bad file stops it, before the long wait for the shards."""
        self._model = model
        self._config = config
        self._tokenizer = ModelTokenizer(model.folder, trust_remote_code=model.is_trusted)
        self._template(None)
        reads_defaults = config.model.generation_config == "auto"
        self._defaults = ModelDefaults.read(model.folder) if reads_defaults else ModelDefaults()

    async def replica_pool(
        self, all_shards: Sequence[ShardClient], memory: Path | None
    ) -> tuple[ReplicaPool, EngineInfo]:
        """`memory` is a file in which a router tells its successors which model they serve."""
        config = self._config
        warms: Sequence[WarmupResult | None]
        if memory and (remembered := await asyncio.to_thread(_recall, memory)):
            warms = await warm_up_again(all_shards, self._ask, config, remembered)
        else:
            warms = await warm_up_first(all_shards, self._ask, config)
            if memory:
                await asyncio.to_thread(memory.write_bytes, warms[0].info.SerializeToString())
        least = min(filter(None, warms), key=lambda warm: warm.response.page_counts[0])
        limits = final_limits(config, least.info, least.request, least.response)
        log.info(
            "a request may have %d tokens, %d of them in its prompt; the KV cache holds %d",
            limits.max_total_tokens,
            limits.max_input_tokens,
            limits.max_batch_total_tokens,
        )
        self._defaults.report()
        metrics.fit_buckets(limits)
        vision = self._vision(least.info)
        decoder = Decoder(vision.prepare, config.request.validation_workers) if vision else None
        replicas = [
            Replica(shards, warm or least, config, decoder, is_up=warm is not None)
            for shards, warm in zip(all_shards, warms, strict=True)
        ]
        replica_pool = ReplicaPool(replicas, least.info, self._model.name, config)
        await replica_pool.restore_adapters()
        return replica_pool, EngineInfo(least.info, least.request, limits)

    def frontend(
        self, client: EngineClient, engine_info: EngineInfo, request_limiter: RequestLimiter
    ) -> Frontend:
        (info, asked, limits), config, model = engine_info, self._config, self._model
        metrics.fit_buckets(limits)
        tokenizer, vision = self._tokenizer, self._vision(info)
        reason = info.no_vision_reason if config.multimodal.max_images else "--max-images is 0"
        template = self._template(vision, reason)
        vocabulary = asked.grammar_vocabulary if asked.HasField("grammar_vocabulary") else None
        grammars = GrammarChecker(vocabulary, client.prepare_grammar)
        engine = AsyncEngine(
            client,
            tokenizer,
            grammars,
            request_limiter,
            limits,
            config.request.validation_workers,
            vision,
        )
        app_state = AppState(
            model_id=model.name,
            compute_type=_compute_type(info, config),
            engine=engine,
            grammars=grammars,
            tokenizer=tokenizer,
            template=template,
            config=config,
            limits=limits,
            adapters=client.adapters,
            defaults=self._defaults,
        )
        about = describe(model.name, model.commit, config, limits, info)
        return Frontend(create_app(app_state, about, client), engine, grammars.close)

    def _ask(self, info: pb.InfoResponse) -> pb.WarmupRequest:
        config, tokenizer = self._config, self._tokenizer
        asked = warmup_request(config, info, tokenizer.max_length)
        if vision := self._vision(info):
            asked.image_cache_tokens = config.multimodal.image_cache_tokens
            asked.max_image_tokens = min(
                vision.layout.max_tokens, config.multimodal.image_cache_tokens
            )
        if not config.request.disable_grammar_support and (found := _for_grammars(tokenizer, info)):
            asked.grammar_vocabulary.CopyFrom(found)
        return asked

    def _template(
        self, vision: "MultimodalProcessor | None", no_vision_reason: str = ""
    ) -> ChatTemplate:
        marks = (
            ImagePlaceholders(vision.layout.placeholder, vision.layout.framed) if vision else None
        )
        folder, override = self._model.folder, self._config.model.tokenizer_config_path
        return ChatTemplate(self._tokenizer, folder, override, marks, no_vision_reason)

    def _vision(self, info: pb.InfoResponse) -> "MultimodalProcessor | None":
        if not (info.HasField("vision") and self._config.multimodal.max_images):
            return None
        from outrider_router.inputs.media.processor import (
            MultimodalProcessor,  # a text model is spared its libraries
        )

        return MultimodalProcessor(info.vision, self._model.folder, self._tokenizer, self._config)


def _recall(memory: Path) -> pb.InfoResponse | None:
    content = memory.read_bytes() if memory.exists() else b""
    return pb.InfoResponse.FromString(content) if content else None


def _for_grammars(tokenizer: ModelTokenizer, info: pb.InfoResponse) -> pb.GrammarVocabulary | None:
    eos_ids = sorted(i for i in tokenizer.eos_ids if i < info.vocab_size)
    if not eos_ids:
        log.warning("grammars are off: the model has no EOS token to end them with")
        return None
    if not tokenizer.vocabulary.has_every_byte:
        log.warning("grammars are off: the tokenizer does not have a token for every byte")
        return None
    return pb.GrammarVocabulary(
        tokenizer_json=tokenizer.to_json(),
        eos_token_ids=eos_ids,
        vocab_size=max(info.vocab_size, len(tokenizer.pretrained)),
    )


def _compute_type(info: pb.InfoResponse, config: OutriderConfig) -> str:
    device = info.device_name.lower().replace(" ", "-")
    count = info.world_size * config.parallel.num_replicas
    return quote(os.environ.get("COMPUTE_TYPE") or f"{count}-{device}", safe="+ /:")
