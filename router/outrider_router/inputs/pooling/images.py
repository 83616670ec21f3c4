"""Prepares the images among a pooling request's inputs, for a model that embeds them."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from outrider_router.errors import InvalidRequestError, MediaError
from outrider_router.inputs.generate_request import TemplatedPrompt
from outrider_router.inputs.media import markers
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.pooling.request import ImageInput, PoolingRequest
from outrider_runtime.tasks import all_of

if TYPE_CHECKING:
    from outrider_router.inputs.media.processor import MultimodalProcessor


async def with_decoded_images(
    request: PoolingRequest,
    processor: "MultimodalProcessor | None",
    in_thread: Callable[[Callable[[], Any]], Awaitable[Any]],
) -> PoolingRequest:
    """They are fetched and limited as those of a chat are."""
    inputs = list(request.inputs)
    images = {index: one for index, one in enumerate(inputs) if isinstance(one, ImageInput)}
    if not images:
        return request
    if processor is None:
        raise InvalidRequestError(markers.refusal("image"))

    async def decode(index: int, prompt: object) -> None:
        assert isinstance(prompt, MultimodalPrompt)
        (item,) = prompt.items
        try:
            media = await in_thread(partial(processor.prepare, item))
        except MediaError as error:
            raise MediaError(f"{item.label}: {error}") from None
        inputs[index] = ImageInput(
            images[index].marked, media.SerializeToString(), item.token_count
        )

    prompts = [TemplatedPrompt(one.marked) for one in images.values()]
    async with processor.expand_media(prompts, in_thread) as expanded:
        await all_of(decode(*pair) for pair in zip(images, expanded, strict=True))
    return replace(request, inputs=inputs)
