"""The multimodal processor: fetches a request's media, and expands them to tokens."""

import hashlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError, MediaError
from outrider_router.inputs.generate_request import Prompt, TemplatedPrompt
from outrider_router.inputs.media import decoding, markers
from outrider_router.inputs.media.base import MediaLayout
from outrider_router.inputs.media.fetching import Fetcher
from outrider_router.inputs.media.loading import load_layouts
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.scheduler.request import MediaItem
from outrider_router.telemetry import metrics
from outrider_runtime.config import OutriderConfig
from outrider_runtime.tasks import all_of

_InThread = Callable[[Callable[[], Any]], Awaitable[Any]]
_Parts = tuple[list[str], list[markers.Source]]
_SCHEME_CHARS = 32


class MultimodalProcessor:
    """Prepares a model's media: their tokens first, and their content if a shard needs it."""

    def __init__(
        self, info: pb.VisionInfo, folder: Path, tokenizer: ModelTokenizer, config: OutriderConfig
    ) -> None:
        self.layouts = load_layouts(info, folder, tokenizer, config)
        self._limits = config.multimodal
        self._fetcher = Fetcher(config)
        self._readers = ThreadPoolExecutor(config.request.validation_workers, "media-headers")

    @asynccontextmanager
    async def expand_media(
        self, prompts: Sequence[Prompt], in_thread: _InThread
    ) -> AsyncIterator[list[Prompt | MultimodalPrompt]]:
        """It decodes no file. Fetched files are held within the block."""
        parts: list[_Parts] = await in_thread(lambda: list(map(self._split, prompts)))
        sources = [source for _, found in parts for source in found]
        self._check(sources)
        numbers = _numbers(sources)
        layouts = [self._layout_of(source, found) for _, found in parts for source in found]
        fetched: dict[str, bytes] = {}

        async def fetch(source: markers.Source, number: int) -> None:
            with _naming_errors(source.modality, number):
                fetched[source.url] = await download(source.url)

        def expand_all() -> list[Prompt | MultimodalPrompt]:
            read = partial(self._read, fetched=fetched)
            items = self._readers.map(read, sources, numbers, layouts)
            return [
                self._multimodal_prompt(prompt, segments, [next(items) for _ in found])
                if found
                else prompt
                for prompt, (segments, found) in zip(prompts, parts, strict=True)
            ]

        remote: dict[str, tuple[markers.Source, int]] = {}
        for source, number in zip(sources, numbers, strict=True):
            if _is_remote(source.url):
                remote.setdefault(source.url, (source, number))
        with self._fetcher.for_request() as download:
            await all_of(fetch(*one) for one in remote.values())
            metrics.IMAGES.inc(len(sources))
            yield await in_thread(expand_all) if sources else list(prompts)

    def prepare(self, item: MediaItem) -> pb.Media:
        """This decodes it, which takes long."""
        media = self.layouts[item.modality].prepare(item)
        media.modality = item.modality
        return media

    def _split(self, prompt: Prompt) -> _Parts:
        if isinstance(prompt, list):
            return [], []
        if isinstance(prompt, TemplatedPrompt):
            text = prompt.text
        else:
            text = markers.from_markdown(prompt) if "image" in self.layouts else prompt
        segments, items = markers.split(text)
        return segments, list(map(markers.source_of, items))

    def _check(self, sources: list[markers.Source]) -> None:
        if lacking := {source.modality for source in sources} - self.layouts.keys():
            raise InvalidRequestError(markers.refusal(min(lacking)))
        if len(sources) > self._limits.max_images:
            kind = "images" if all(one.modality == "image" for one in sources) else "media items"
            raise InvalidRequestError(
                f"the request has {len(sources)} {kind}, and the limit is "
                f"{self._limits.max_images} (--max-images)"
            )

    def _layout_of(self, source: markers.Source, of_prompt: list[markers.Source]) -> MediaLayout:
        layout = self.layouts[source.modality]
        is_alone = sum(one.modality == source.modality for one in of_prompt) == 1
        return layout if is_alone else layout.beside_others()

    def _read(
        self, source: markers.Source, number: int, layout: MediaLayout, fetched: dict[str, bytes]
    ) -> tuple[MediaItem, str]:
        url, modality, low_detail = source
        with _naming_errors(modality, number):
            if url not in fetched and not url[:_SCHEME_CHARS].lower().lstrip().startswith("data:"):
                raise MediaError("its URL must begin with http://, https:// or data:")
            file = fetched[url] if url in fetched else decoding.from_data_url(url)
            tokens = layout.read(file, low_detail)
            if not tokens.token_count:
                raise MediaError("it is too short to give a token")
        # One file may be read in several ways: a film as video or as audio.
        digest = hashlib.sha256(f"{modality} {low_detail:d} {tokens.notes!r} ".encode())
        digest.update(file)
        item = MediaItem(
            number,
            digest.digest(),
            tokens.token_count,
            file,
            layout.token_id,
            layout.attends_both_ways,
            modality,
            tokens.grids,
            low_detail,
            tokens.notes,
        )
        return item, tokens.text

    def _multimodal_prompt(
        self, prompt: Prompt, segments: list[str], read: list[tuple[MediaItem, str]]
    ) -> MultimodalPrompt:
        items, limit = [item for item, _ in read], self._limits.image_cache_tokens
        if (count := sum({item.digest: item.token_count for item in items}.values())) > limit:
            raise InvalidRequestError(
                f"the prompt's media take {count} tokens, and the limit is {limit} "
                "(--image-cache-tokens)"
            )
        is_templated, texts = isinstance(prompt, TemplatedPrompt), []
        for item, text in read:
            layout = self.layouts[item.modality]
            texts.append(text if is_templated else layout.framed.replace(layout.placeholder, text))
        tokens = {self.layouts[item.modality].token for item in items}
        literal_counts = [sum(map(segment.count, tokens)) for segment in segments]
        rules = self.layouts[items[-1].modality].prompt_rules
        texts[-1] += rules.after_items
        text = markers.join(segments, texts) + rules.after_prompt
        is_complete = not rules.adds_special_tokens
        expanded = TemplatedPrompt(text, is_complete) if is_templated or is_complete else text
        return MultimodalPrompt(expanded, items, literal_counts, rules.max_bidirectional_tokens)


def _numbers(sources: list[markers.Source]) -> list[int]:
    """Each one's place among those of its modality, from 1."""
    seen: Counter[str] = Counter()
    numbers = []
    for source in sources:
        seen[source.modality] += 1
        numbers.append(seen[source.modality])
    return numbers


def _is_remote(url: str) -> bool:
    return url[:_SCHEME_CHARS].lower().lstrip().startswith(("http://", "https://"))


@contextmanager
def _naming_errors(modality: str, number: int) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise MediaError(f"{modality} {number}: {error}") from None
