"""Puts a router together, for the shards that it finds."""

import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from outrider_proto import generate_pb2 as pb
from outrider_router.api.app import create_app
from outrider_router.api.info import describe
from outrider_router.api.served import Served
from outrider_router.chat.content import ImageMarks
from outrider_router.chat.template import ChatTemplate
from outrider_router.generator import Generator
from outrider_router.grammars.checker import GrammarChecker
from outrider_router.lifetime import Running
from outrider_router.limits import final_limits, warmup_request
from outrider_router.options import Settings
from outrider_router.recovery import Recovery, warm_up, within_recovery_timeout
from outrider_router.shards import ShardLostError, Shards
from outrider_router.telemetry import metrics
from outrider_router.text.tokenizer import ModelTokenizer

if TYPE_CHECKING:
    from outrider_router.images.vision import Vision

log = logging.getLogger(__name__)


class Model(NamedTuple):
    folder: Path
    name: str
    commit: str | None
    is_trusted: bool


async def start(
    model: Model, sockets: Sequence[str], settings: Settings, *, is_restart: bool
) -> Running:
    """The event loop goes on meanwhile, to answer probes."""
    tokenizer = await asyncio.to_thread(
        ModelTokenizer, model.folder, trust_remote_code=model.is_trusted
    )
    template = ChatTemplate(tokenizer, model.folder, settings.tokenizer_config_path)

    vision: Vision | None = None

    def ask(info: pb.InfoResponse) -> pb.WarmupRequest:
        nonlocal vision
        asked = warmup_request(settings, info, tokenizer.max_length)
        if vision := _load_vision(info, model.folder, tokenizer, settings):
            asked.image_cache_tokens = settings.image_cache_tokens
            asked.max_image_tokens = min(vision.layout.most_tokens, settings.image_cache_tokens)
        if not settings.disable_grammar_support and (found := _for_grammars(tokenizer, info)):
            asked.grammar_vocabulary.CopyFrom(found)
        return asked

    shards = Shards(sockets)
    async with within_recovery_timeout(settings) if is_restart else nullcontext():
        warm = await warm_up(shards, ask)
    info, asked = warm.info, warm.asked
    limits = final_limits(settings, info, asked, warm.got)
    log.info(
        "a request may have %d tokens, %d of them in its prompt; the KV cache holds %d",
        limits.max_total_tokens,
        limits.max_input_tokens,
        limits.max_batch_total_tokens,
    )
    metrics.fit_buckets(limits)
    marks = ImageMarks(vision.layout.placeholder, vision.layout.framed) if vision else None
    template.take_images(
        marks, info.no_vision_reason if settings.max_images else "--max-images is 0"
    )

    recovery = Recovery(shards, warm, settings, model.name)
    with suppress(ShardLostError):  # the stream will tell
        await recovery.adapters.restore()  # the last router may have died amid a change
    engine = recovery.engine
    vocabulary = asked.grammar_vocabulary if asked.HasField("grammar_vocabulary") else None
    grammars = GrammarChecker(vocabulary, shards.prepare_grammar)
    generator = Generator(
        engine, tokenizer, grammars, recovery.adapters, limits, settings.validation_workers, vision
    )
    compute_type = _compute_type(info)
    served = Served(model.name, compute_type, generator, tokenizer, template, settings, limits)
    about = describe(model.name, model.commit, settings, limits, info)
    app = create_app(served, about, engine, shards.profile)
    return Running(app, served, recovery.run, grammars.close)


def _load_vision(
    info: pb.InfoResponse, folder: Path, tokenizer: ModelTokenizer, settings: Settings
) -> "Vision | None":
    if not (info.HasField("vision") and settings.max_images):
        return None
    from outrider_router.images.vision import Vision  # a text model is spared its libraries

    return Vision(info.vision, folder, tokenizer, settings)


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


def _compute_type(info: pb.InfoResponse) -> str:
    device = info.device_name.lower().replace(" ", "-")
    return quote(os.environ.get("COMPUTE_TYPE") or f"{info.world_size}-{device}", safe="+ /:")
