"""How each family cuts an image into tiles, and writes it as tokens.

transformers' processors do the resizing. The tokens follow from the size alone, so that an image
which is cached need not be decoded.
"""

from abc import abstractmethod
from importlib import import_module
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import MediaError
from outrider_router.inputs.media import decoding
from outrider_router.inputs.media.base import MediaLayout, MediaTokens
from outrider_router.inputs.media.decoding import check_pixels
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.scheduler.request import Grid, MediaItem

Pixels = npt.NDArray[np.uint8]  # [tiles, 3, height, width]

_LINE_END = -1
LOW_DETAIL_SIDE = 512  # as OpenAI's


class ImageTokens(NamedTuple):
    """The text that replaces one image's placeholder."""

    text: str
    token_count: int  # of image tokens
    columns: int = 0  # for multimodal RoPE: the tokens are a grid of this width


class ImageLayout(MediaLayout):
    """How a family tiles an image. This base has one tile, as LLaVA does.

    Raises `ValueError` for settings that do not fit the model.
    """

    def __init__(self, info: pb.VisionInfo, settings: dict[str, Any], tokenizer: ModelTokenizer):
        self._info = info
        self._processor = self._load_processor(settings)
        self.image_token, *self._frame = (
            tokenizer.whole_token(i) for i in (info.image_token_id, *info.frame_token_ids)
        )
        self.token, self.token_id = self.image_token, info.image_token_id
        self.attends_both_ways = info.attends_both_ways
        processor, ones = self._processor, np.ones(3)
        mean, std = (
            (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        )
        self.scales = ones * (processor.rescale_factor if processor.do_rescale else 1) / std
        self.offsets = -ones * mean / std

    @property
    def max_tokens(self) -> int:
        return self._info.tile_tokens

    def read(self, file: bytes, low_detail: bool) -> MediaTokens:
        size = decoding.shrunk(*decoding.read_size(file), LOW_DETAIL_SIDE if low_detail else None)
        text, count, columns = self.to_tokens(*size)
        return MediaTokens(text, count, (Grid(count // columns, columns),) if columns else ())

    def prepare(self, item: MediaItem) -> pb.Media:
        image = decoding.decode(item.file)
        if item.low_detail:
            image = image.resize(decoding.shrunk(image.height, image.width, LOW_DETAIL_SIDE)[::-1])
        if self.to_tokens(image.height, image.width).token_count != item.token_count:
            raise MediaError("its size is not the one that its header gives")
        return self.media(image)

    def media(self, image: Image.Image) -> pb.Media:
        """What the shard's encoder takes."""
        pixels = self.pixels(image)
        return pb.Media(
            pixels=pixels.tobytes(),
            shape=pixels.shape,
            scales=self.scales,
            offsets=self.offsets,
            order=self.order(image.height, image.width),
        )

    def to_tokens(self, height: int, width: int) -> ImageTokens:
        """What takes the placeholder's place."""
        if self._processor.do_pad:  # to a square
            check_pixels(max(height, width) ** 2)
        return self._repeated(self._info.tile_tokens)

    def pixels(self, image: Image.Image) -> Pixels:
        values = self._processor([image], do_rescale=False, do_normalize=False)["pixel_values"][0]
        tiles, side = np.asarray(values, np.uint8), self._info.tile_pixels
        if tiles.shape[-2:] != (side, side):
            raise ValueError(f"its tiles are {tiles.shape[-2:]}, and the tower takes {side}")
        return tiles.reshape(-1, 3, side, side)

    def order(self, height: int, width: int) -> list[int]:
        """As in `pb.Media`."""
        return []

    def _load_processor(self, settings: dict[str, Any]) -> Any:
        names = {"CLIP": "clip", "Siglip": "siglip", "Llava": "llava"}
        kind = settings.get("image_processor_type") or settings.get("feature_extractor_type")
        name = str(kind or "CLIP").split("ImageProcessor")[0].removesuffix("FeatureExtractor")
        if name not in names:
            raise ValueError(f"{kind} is not supported")
        return getattr(_module(names[name]), f"{name}ImageProcessorPil").from_dict(settings)

    def _repeated(self, count: int, columns: int = 0) -> ImageTokens:
        return ImageTokens(self.image_token * count, count, columns)


class _LlavaNext(ImageLayout):
    """The whole picture, then a grid of tiles read line by line, without its padding."""

    def _load_processor(self, settings: dict[str, Any]) -> Any:
        return _module("llava_next").LlavaNextImageProcessorPil.from_dict(settings)

    @property
    def max_tokens(self) -> int:
        return max(len(self.order(*size)) for size in self._processor.image_grid_pinpoints)

    def to_tokens(self, height: int, width: int) -> ImageTokens:
        return self._repeated(len(self.order(height, width)))

    def order(self, height: int, width: int) -> list[int]:
        info, sizes = self._info, self._processor.image_grid_pinpoints
        best = _module("llava_next").select_best_resolution((height, width), sizes)
        rows, columns = (pixels // info.tile_pixels for pixels in best)
        side = info.tile_pixels // info.token_pixels
        whole, tiles = np.split(np.arange((1 + rows * columns) * side**2), [side**2])
        grid = tiles.reshape(rows, columns, side, side).swapaxes(1, 2).reshape(rows * side, -1)
        if width / height > columns / rows:
            margin = (len(grid) - int(round(height * (columns * side / width), 7))) // 2
            grid = grid[margin : len(grid) - margin]
        else:
            margin = (columns * side - int(round(width * (len(grid) / height), 7))) // 2
            grid = grid[:, margin : columns * side - margin]
        lines = np.pad(grid, ((0, 0), (0, 1)), constant_values=_LINE_END)
        return [*whole.tolist(), *lines.ravel().tolist()]


class _Gemma3(ImageLayout):
    def _load_processor(self, settings: dict[str, Any]) -> Any:
        if settings.get("do_pan_and_scan"):
            raise ValueError("do_pan_and_scan is not supported")
        return _module("gemma3").Gemma3ImageProcessorPil.from_dict(settings)

    @property
    def placeholder(self) -> str:
        return self._frame[0]

    def to_tokens(self, height: int, width: int) -> ImageTokens:
        count = self._info.tile_tokens
        return ImageTokens("\n\n" + (self.image_token * count).join(self._frame) + "\n\n", count)


class _Idefics3(ImageLayout):
    """A grid of tiles, each after its name, and then the whole picture."""

    _FENCE = "<fake_token_around_image>"

    def _load_processor(self, settings: dict[str, Any]) -> Any:
        name = "SmolVLM" if self._info.family == "smolvlm" else "Idefics3"
        _require_resizing(settings)
        self._module = _module(name.lower())
        processor = getattr(self._module, f"{name}ImageProcessorPil")
        return processor.from_dict(settings | {"do_pad": False})

    @property
    def max_tokens(self) -> int:
        return self.to_tokens(1, 1).token_count

    def to_tokens(self, height: int, width: int) -> ImageTokens:
        (rows, columns), tile = self._grid(height, width), self._repeated(self._info.tile_tokens)
        lines = [
            "".join(f"{self._FENCE}<row_{r + 1}_col_{c + 1}>{tile.text}" for c in range(columns))
            for r in range(rows)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        text = f"{grid}{self._FENCE}<global-img>{tile.text}{self._FENCE}"
        return ImageTokens(text, (rows * columns + 1) * tile.token_count)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """Its rows and columns: none, if one tile is enough."""
        if not self._processor.do_image_splitting:
            return 0, 0
        blank, side = np.broadcast_to(0, (3, height, width)), self._info.tile_pixels
        longest = self._processor.size["longest_edge"]
        height, width = self._module.get_resize_output_image_size(blank, longest)
        ratio, tiles = width / height, ceil(max(height, width) / side)
        if tiles == 1:
            return 0, 0
        if width >= height:
            return ceil(int(tiles * side / ratio) / side), tiles
        return tiles, ceil(int(tiles * side * ratio) / side)


class _WholePicture(ImageLayout):
    """One tile of the picture's own shape."""

    def pixels(self, image: Image.Image) -> Pixels:
        """The processor would go on to cut it into patches of floats, eight times as large."""
        height, width = self._resized(image.height, image.width)
        resized = image.resize((width, height), self._processor.resample)
        return np.stack([np.asarray(band) for band in resized.split()])[None]

    @abstractmethod
    def _resized(self, height: int, width: int) -> tuple[int, int]: ...


class _Qwen2VL(_WholePicture):
    def _load_processor(self, settings: dict[str, Any]) -> Any:
        _require_resizing(settings)
        processor = _module("qwen2_vl").Qwen2VLImageProcessorPil.from_dict(settings)
        side, wanted = processor.patch_size * processor.merge_size, self._info.token_pixels
        if side != wanted:
            raise ValueError(f"patch_size times merge_size is {side}, and the tower's is {wanted}")
        return processor

    @property
    def framed(self) -> str:
        return self.placeholder.join(self._frame)

    @property
    def max_tokens(self) -> int:
        return int(self._processor.size["longest_edge"] // self._info.token_pixels**2)

    def to_tokens(self, height: int, width: int) -> ImageTokens:
        rows, columns = (n // self._info.token_pixels for n in self._resized(height, width))
        return self._repeated(rows * columns, columns)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        limits = (self._processor.size[edge] for edge in ("shortest_edge", "longest_edge"))
        found = _module("qwen2_vl").smart_resize(height, width, self._info.token_pixels, *limits)
        return found[0], found[1]


class _Gemma4(_WholePicture):
    """It is scaled up or down to fill `max_soft_tokens`."""

    def _load_processor(self, settings: dict[str, Any]) -> Any:
        _require_resizing(settings)
        # The unified model's processor resizes alike, and needs torchvision.
        processor = _module("gemma4").Gemma4ImageProcessorPil.from_dict(settings)
        side, wanted = processor.patch_size * processor.pooling_kernel_size, self._info.token_pixels
        if side != wanted:
            raise ValueError(
                f"patch_size times pooling_kernel_size is {side}, and the tower's is {wanted}"
            )
        return processor

    @property
    def max_tokens(self) -> int:
        return int(self._processor.max_soft_tokens)

    def to_tokens(self, height: int, width: int) -> ImageTokens:
        count = prod(self._resized(height, width)) // self._info.token_pixels**2
        return ImageTokens((self.image_token * count).join(self._frame), count)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        resize = _module("gemma4").get_aspect_ratio_preserving_size
        found = resize(height, width, self._info.token_pixels, self.max_tokens, 1)
        return found[0], found[1]


class _Pixtral(_WholePicture):
    """Each line of tokens is followed by a token that ends it, or the image."""

    _BREAK, _END = "[IMG_BREAK]", "[IMG_END]"

    def _load_processor(self, settings: dict[str, Any]) -> Any:
        _require_resizing(settings)
        processor = _module("pixtral").PixtralImageProcessorPil.from_dict(settings)
        size = processor.size
        self._largest = (size.longest_edge or size.height, size.longest_edge or size.width)
        return processor

    @property
    def max_tokens(self) -> int:
        return self.to_tokens(*self._largest).token_count

    def to_tokens(self, height: int, width: int) -> ImageTokens:
        rows, columns = (n // self._info.token_pixels for n in self._resized(height, width))
        text = self._BREAK.join([self.image_token * columns] * rows) + self._END
        return ImageTokens(text, rows * columns)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        blank, side = np.broadcast_to(0, (3, height, width)), self._info.token_pixels
        resize = _module("pixtral").get_resize_output_image_size
        height, width = resize(blank, self._largest, side, "channels_first")
        return max(height, side), max(width, side)  # a thin picture's side may round to nothing


def _require_resizing(settings: dict[str, Any]) -> None:
    """For a layout that counts tokens by the size after resizing."""
    if not settings.get("do_resize", True):
        raise ValueError("do_resize must be true")


def _module(model_type: str) -> Any:
    """Not through `AutoImageProcessor`, which may want torchvision."""
    return import_module(f"transformers.models.{model_type}.image_processing_pil_{model_type}")


# By `VisionInfo.family`.
LAYOUTS: dict[str, type[ImageLayout]] = {
    "gemma3": _Gemma3,
    "gemma4": _Gemma4,
    "gemma4_unified": _Gemma4,
    "idefics3": _Idefics3,
    "llava": ImageLayout,
    "llava_next": _LlavaNext,
    "mistral3": _Pixtral,
    "pixtral": _Pixtral,
    "qwen2_5_vl": _Qwen2VL,
    "qwen2_vl": _Qwen2VL,
    "qwen3_5": _Qwen2VL,
    "qwen3_5_moe": _Qwen2VL,
    "qwen3_vl": _Qwen2VL,
    "qwen3_vl_moe": _Qwen2VL,
    "qwen4": _Qwen2VL,
    "qwen4_exp": _Qwen2VL,
    "qwen4_moe": _Qwen2VL,
    "smolvlm": _Idefics3,
}
