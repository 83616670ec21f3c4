"""Puts a router together, for the shards that it finds."""

import logging
import os
from pathlib import Path
from urllib.parse import quote

from outrider_proto import generate_pb2 as pb
from outrider_router.api.app import create_app
from outrider_router.api.info import describe
from outrider_router.api.served import Served
from outrider_router.chat.template import ChatTemplate
from outrider_router.engine import Engine
from outrider_router.errors import StartupError
from outrider_router.generator import Generator
from outrider_router.grammars.checker import GrammarChecker
from outrider_router.lifetime import serve_http
from outrider_router.limits import final_limits, warmup_request
from outrider_router.listener import Listener
from outrider_router.options import Settings
from outrider_router.scheduling.pool import PagePool
from outrider_router.scheduling.scheduler import Scheduler
from outrider_router.shards import Shards
from outrider_router.text.tokenizer import ModelTokenizer

log = logging.getLogger(__name__)


async def serve(
    folder: Path, model_id: str, model_sha: str | None, sockets: list[str], settings: Settings
) -> None:
    listener = Listener(settings.hostname, settings.port)
    tokenizer = ModelTokenizer(folder)
    template = ChatTemplate(tokenizer, folder, settings.tokenizer_config_path)
    shards = Shards(sockets)
    info = await shards.info()
    if [group.kind for group in info.cache_groups] != [pb.CacheGroup.KIND_FULL]:
        raise StartupError("the shard needs a kind of cache that this router cannot manage")
    asked = warmup_request(settings, info, tokenizer.max_length)
    vocabulary = None if settings.disable_grammar_support else _for_grammars(tokenizer, info)
    if vocabulary is not None:
        asked.grammar_vocabulary.CopyFrom(vocabulary)
    got = await shards.warm_up(asked)
    limits = final_limits(settings, info, asked, got)
    log.info(
        "a request may have %d tokens, %d of them in its prompt; the KV cache holds %d",
        limits.max_total_tokens,
        limits.max_input_tokens,
        limits.max_batch_total_tokens,
    )

    page_tokens = info.cache_groups[0].page_tokens
    scheduler = Scheduler(
        PagePool(got.page_counts[0], page_tokens, prefix_caching=settings.prefix_caching),
        max_rows=asked.max_rows,
        max_prefill_tokens=got.max_prefill_tokens,
        costs=got.costs if got.HasField("costs") else None,
        epoch=info.epoch + 1,
    )
    engine = Engine(scheduler, shards)
    grammars = GrammarChecker(vocabulary, shards.prepare_grammar)
    generator = Generator(engine, tokenizer, grammars, limits, settings.validation_workers)
    served = Served(model_id, _compute_type(info), generator, tokenizer, template, settings, limits)
    app = create_app(served, describe(model_id, model_sha, settings, limits, info), shards.profile)
    try:
        await serve_http(listener, app, engine, served)
    finally:
        await grammars.close()


def _for_grammars(tokenizer: ModelTokenizer, info: pb.InfoResponse) -> pb.GrammarVocabulary | None:
    eos_ids = sorted(i for i in tokenizer.eos_ids if i < info.vocab_size)
    if not eos_ids:
        log.warning("grammars are off: the model has no EOS token to end them with")
        return None
    return pb.GrammarVocabulary(
        tokenizer_json=tokenizer.to_json(),
        eos_token_ids=eos_ids,
        vocab_size=max(info.vocab_size, len(tokenizer.pretrained)),
    )


def _compute_type(info: pb.InfoResponse) -> str:
    device = info.device_name.lower().replace(" ", "-")
    return quote(os.environ.get("COMPUTE_TYPE") or f"{info.world_size}-{device}", safe="+ /:")
