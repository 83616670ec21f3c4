"""Assembles the parts of an engine from a config, a model's files and its shards."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from outrider_proto import generate_pb2 as pb
from outrider_router.engine.client import EngineInfo, ModelLocation
from outrider_router.engine.media_sender import MediaDecoder
from outrider_router.engine.replica import Replica
from outrider_router.engine.replica_pool import ReplicaPool
from outrider_router.inputs.chat.content import Placeholders
from outrider_router.inputs.chat.template import ChatTemplate
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.shard_client.client import ShardClient
from outrider_router.shard_client.limits import final_limits, warmup_request
from outrider_router.shard_client.warmup import WarmupResult, warm_up_again, warm_up_first
from outrider_router.telemetry import metrics
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError

if TYPE_CHECKING:
    from outrider_router.inputs.media.processor import MultimodalProcessor

log = logging.getLogger(__name__)


class EngineBuilder:
    """Loads the tokenizer and warms up the shards, for an `AsyncEngine` or an engine core."""

    def __init__(self, config: OutriderConfig, model: ModelLocation) -> None:
        """This takes seconds. A bad file stops it, before the long wait for the shards."""
        self.config = config
        self.model = model
        trusts_code = config.model.trust_remote_code
        self.tokenizer = ModelTokenizer(model.folder, trust_remote_code=trusts_code)
        self._formats = self.chat_template(None).formats

    async def connect(
        self, all_shards: Sequence[ShardClient], memory: Path | None
    ) -> tuple[ReplicaPool, EngineInfo]:
        """Waits for the shards. The file `memory` tells a restarted router its model."""
        config = self.config
        results: Sequence[WarmupResult | None]
        if memory and (remembered := await asyncio.to_thread(_read_info, memory)):
            results = await warm_up_again(all_shards, self._warmup_request, config, remembered)
        else:
            results = await warm_up_first(all_shards, self._warmup_request, config)
            if memory:
                await asyncio.to_thread(memory.write_bytes, results[0].info.SerializeToString())
        smallest = min(filter(None, results), key=lambda result: result.response.page_counts[0])
        limits = final_limits(config, smallest.info, smallest.request, smallest.response)
        if smallest.info.HasField("pooling"):
            log.info("an input may have %d tokens", limits.max_input_tokens)
        else:
            log.info(
                "a request may have %d tokens, %d of them in its prompt; the KV cache holds %d",
                limits.max_total_tokens,
                limits.max_input_tokens,
                limits.max_batch_total_tokens,
            )
            log.info("%s", self._formats)
        if length := smallest.info.fixed_acceptance_length:
            if not smallest.response.draft_costs:
                raise StartupError(
                    "--fixed-acceptance-length needs drafts, and this model is served without; "
                    "give --speculate or --draft-model"
                )
            if length > 1 + (most := smallest.info.draft_tokens):
                raise StartupError(
                    f"--fixed-acceptance-length {length:g} cannot be reached: a pass with "
                    f"{most} drafts gives at most {1 + most} tokens; raise --speculate"
                )
            log.warning(
                "--fixed-acceptance-length: a pass gives %g tokens on average, right or not", length
            )
        metrics.fit_buckets(limits)
        vision = self.multimodal_processor(smallest.info)
        decoder = (
            MediaDecoder(vision.prepare, config.request.validation_workers) if vision else None
        )
        replicas = [
            Replica(shards, result or smallest, config, decoder, is_up=result is not None)
            for shards, result in zip(all_shards, results, strict=True)
        ]
        replica_pool = ReplicaPool(replicas, smallest.info, self.model.name, config)
        await replica_pool.restore_adapters()
        return replica_pool, EngineInfo(smallest.info, smallest.request, limits)

    def _warmup_request(self, info: pb.InfoResponse) -> pb.WarmupRequest:
        config, tokenizer = self.config, self.tokenizer
        request = warmup_request(config, info, tokenizer.max_length)
        if info.HasField("pooling") or info.encoder.audio_samples:  # no images and no grammars
            return request
        if vision := self.multimodal_processor(info):
            request.image_cache_tokens = config.multimodal.image_cache_tokens
            for modality, layout in vision.layouts.items():
                tokens = min(layout.max_tokens, config.multimodal.image_cache_tokens)
                if modality == "image":
                    request.max_image_tokens = tokens
                else:
                    request.max_item_tokens[modality] = tokens
        if not config.request.disable_grammar_support and (
            found := _grammar_vocabulary(tokenizer, info)
        ):
            request.grammar_vocabulary.CopyFrom(found)
        return request

    def chat_template(
        self, vision: "MultimodalProcessor | None", no_vision_reason: str = ""
    ) -> ChatTemplate:
        placeholders = {
            modality: Placeholders(layout.placeholder, layout.framed)
            for modality, layout in (vision.layouts if vision else {}).items()
        }
        config = self.config.model
        return ChatTemplate(
            self.tokenizer,
            self.model.folder,
            config.tokenizer_config_path,
            placeholders,
            no_vision_reason,
            tool_call_parser=config.tool_call_parser,
            reasoning_parser=config.reasoning_parser,
        )

    def multimodal_processor(self, info: pb.InfoResponse) -> "MultimodalProcessor | None":
        if not (info.HasField("vision") and self.config.multimodal.max_images):
            return None
        # Imported here, so that a text model does not load the image libraries.
        from outrider_router.inputs.media.processor import MultimodalProcessor

        return MultimodalProcessor(info.vision, self.model.folder, self.tokenizer, self.config)


def _read_info(memory: Path) -> pb.InfoResponse | None:
    content = memory.read_bytes() if memory.exists() else b""
    return pb.InfoResponse.FromString(content) if content else None


def _grammar_vocabulary(
    tokenizer: ModelTokenizer, info: pb.InfoResponse
) -> pb.GrammarVocabulary | None:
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
