"""From a file, as people have them, to upright RGB pixels."""

import binascii
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from outrider_router.errors import MediaError
from outrider_router.inputs.media import jpeg

# Pillow knows many more, some by running other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF")
_HEIC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"}
_MAX_BRANDS_BYTES = 256
_MAX_HEIC_BOXES = 16  # at the top level, where a phone's file has a few
_MAX_ASPECT_RATIO = 200  # resizing by the shorter side would take memory without limit
_TO_STANDARD_BASE64 = bytes.maketrans(b"-_", b"+/")
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def limit_pixels(limit: int) -> None:
    """For the whole process: Pillow allocates some frames as it opens a file."""
    Image.MAX_IMAGE_PIXELS = limit
    PngImagePlugin.MAX_TEXT_CHUNK = 16 << 20  # editors leave megabytes of XMP
    warnings.filterwarnings("ignore", module="PIL")  # they would put clients' files in the log


def from_data_url(url: str) -> bytes:
    """Its MIME type is ignored, as the content tells."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise MediaError("its data URL has no comma")
    content = unquote_to_bytes(payload) if "%" in payload else payload.encode()
    if not header.lower().rstrip().endswith("base64"):
        return content
    content = content.translate(_TO_STANDARD_BASE64, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(content + b"=" * (-len(content) % 4), strict_mode=True)
    except binascii.Error:
        raise MediaError("its base64 is not valid") from None


def read_size(file: bytes) -> tuple[int, int]:
    """The height and the width once it is upright, from the header."""
    with _opened(file) as (image, orientation):
        width, height = image.size
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise MediaError(
            f"it is {width} by {height} pixels, and one side may be at most "
            f"{_MAX_ASPECT_RATIO} times the other"
        )
    return (width, height) if orientation >= 5 else (height, width)


def shrunk(height: int, width: int, longest_side: int | None) -> tuple[int, int]:
    """The size within `longest_side`, in the same proportions. It never grows."""
    scale = min(longest_side / max(height, width), 1) if longest_side else 1
    return max(round(height * scale), 1), max(round(width * scale), 1)


def decode(file: bytes) -> Image.Image:
    """Its first frame, on white. This may take long."""
    with _opened(file) as (image, orientation):
        flat = _in_eight_bits(_loaded(image, file))
        if flat.has_transparency_data:
            flat = Image.alpha_composite(
                Image.new("RGBA", flat.size, "white"), flat.convert("RGBA")
            )
        flat = flat if flat.mode == "RGB" else flat.convert("RGB")
        return flat.transpose(_UPRIGHTING[orientation]) if orientation in _UPRIGHTING else flat


def check_pixels(count: int) -> None:
    if Image.MAX_IMAGE_PIXELS and count > Image.MAX_IMAGE_PIXELS:
        raise _too_many_pixels()


@contextmanager
def _opened(file: bytes) -> Iterator[tuple[Image.Image, int]]:
    try:
        image = _open(file)
        check_pixels(image.width * image.height)
        yield image, _orientation(image, file)
    except MediaError:
        raise
    except Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except UnidentifiedImageError:
        raise MediaError(f"it is broken, or none of {', '.join(_FORMATS)}, HEIC") from None
    except Exception as error:  # a broken file raises almost any type
        raise MediaError(f"it cannot be decoded: {str(error).strip()}") from None


def _open(file: bytes) -> Image.Image:
    brands = file[8 : min(int.from_bytes(file[:4]), _MAX_BRANDS_BYTES)]
    if file[4:8] == b"ftyp" and any(brand in brands for brand in _HEIC_BRANDS):
        from pillow_heif import HeifImageFile  # here, since its libraries are large

        _check_heic_is_whole(file)
        return HeifImageFile(BytesIO(file))  # type: ignore[no-untyped-call]
    return Image.open(BytesIO(file), formats=_FORMATS)


def _check_heic_is_whole(file: bytes) -> None:
    """libheif leaves the tiles that a file lacks blank, and reports nothing."""
    start = 0
    for _ in range(_MAX_HEIC_BOXES):
        size, kind = int.from_bytes(file[start : start + 4]), file[start + 4 : start + 8]
        if size == 1:
            size = int.from_bytes(file[start + 8 : start + 16])
        start += size
        if kind == b"mdat" and start > len(file):
            raise MediaError("it cannot be decoded: image file is truncated")
        if not size:
            return


def _loaded(image: Image.Image, file: bytes) -> Image.Image:
    try:
        image.load()
    except OSError:
        if image.format != "JPEG" or (whole := jpeg.decode_unterminated(file)) is None:
            raise
        return whole
    return image


def _orientation(image: Image.Image, file: bytes) -> int:
    if image.format in ("TIFF", "HEIF"):  # their decoders turn them
        return 1
    # Viewers show a photo whose EXIF is broken.
    with suppress(SyntaxError, ValueError, struct.error):
        if image.format == "PNG" and (found := _exif_of_png(file)):
            image.info["exif"] = found
        exif = Image.Image.getexif(image) if image.format == "PNG" else image.getexif()
        if (orientation := exif.get(ExifTags.Base.Orientation)) in _UPRIGHTING:
            return int(orientation)
    return 1


def _exif_of_png(file: bytes) -> bytes | None:
    """Pillow would decode all the pixels to look behind them."""
    start = 8 if b"eXIf" in file else len(file)
    while start < len(file):
        length, kind = struct.unpack_from(">I4s", file, start)
        if kind == b"eXIf":
            return file[start + 8 : start + 8 + length]
        start += 12 + length
    return None


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips wider greys, which leaves them white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    if image.mode == "F":
        values = np.nan_to_num(values, posinf=1)
        greys = (values * 255 if values.max() <= 1 else values).round()
    else:  # 32 bits have no usual range
        greys = values if image.mode == "I" and values.max() <= 255 else values >> 8
    if "transparency" in image.info:
        greys = np.where(values == image.info["transparency"], 255, greys)
    return Image.fromarray(greys.clip(0, 255).astype(np.uint8))


def _too_many_pixels() -> MediaError:
    return MediaError(f"it has over {Image.MAX_IMAGE_PIXELS} pixels (--max-image-pixels)")
