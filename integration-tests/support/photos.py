"""Photos as people have them, each with the clean picture that a viewer would show."""

import base64
from io import BytesIO
from urllib.parse import quote

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps

from pictures import data_url, file_of, picture

UPRIGHT = picture(72, 40, 9)
_GREY = UPRIGHT.convert("L")
_PALETTE = UPRIGHT.quantize(64)


def _lossy(image, kind, **options):
    file = file_of(image, kind, **options)
    return data_url(file), ImageOps.exif_transpose(Image.open(BytesIO(file))).convert("RGB")


def _lossless(image, clean, kind="PNG", **options):
    return data_url(file_of(image, kind, **options)), clean.convert("RGB")


def _exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def as_a_camera_stores_it(orientation, upright=UPRIGHT):
    """By EXIF's definition: where the first row and the first column belong."""
    pixels = np.asarray(upright)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return Image.fromarray(pixels.swapaxes(0, 1) if orientation >= 5 else pixels)


def _with_a_hole(image):
    """What lies under it must not show."""
    holed, clean = image.copy(), image.convert("RGB")
    alpha = Image.new("L", image.size, 255)
    alpha.paste(0, (0, 0, 30, 20))
    holed.putalpha(alpha)
    clean.paste("white", (0, 0, 30, 20))
    return holed, clean


def _with_exif_last():
    file = file_of(as_a_camera_stores_it(6), exif=_exif(6))
    start, end = file.index(b"eXIf") - 4, file.index(b"IDAT") - 4
    return file[:start] + file[end:-12] + file[start:end] + file[-12:]


def _without_a_colour():
    is_clear = np.asarray(_PALETTE)[..., None] == 5
    return Image.fromarray(np.where(is_clear, np.uint8(255), np.asarray(_PALETTE.convert("RGB"))))


def heic(image, orientation=1, **options):
    """As a phone writes it: a grid of tiles, turned by a property that its EXIF repeats."""
    options = {"exif": _exif(orientation).tobytes(), "tile_size": 64, "quality": 95} | options
    pillow_heif.encode(image.mode, image.size, image.tobytes(), file := BytesIO(), **options)
    return file.getvalue()


def photos():
    """A URL and the clean picture, by name."""
    file, wide = file_of(UPRIGHT), Image.fromarray(np.asarray(_GREY).astype(np.uint16) * 257)
    frames = {"save_all": True, "append_images": [picture(72, 40, 1).quantize(64)]}
    urls = {
        "a wrong MIME type": data_url(file, "image/jpeg"),
        "no MIME type": data_url(file, ""),
        "line breaks": "data:image/png;base64," + base64.encodebytes(file).decode(),
        "CRLF": "data:;base64," + base64.encodebytes(file).decode().replace("\n", "\r\n"),
        "URL-safe base64": "data:;base64," + base64.urlsafe_b64encode(file).decode().rstrip("="),
        "percent signs": "data:image/png," + quote(file),
    }
    turned = {
        f"{kind} in orientation {n}": _lossless(
            as_a_camera_stores_it(n), UPRIGHT, kind, exif=_exif(n), lossless=True
        )
        for kind, orientations in (("PNG", range(1, 9)), ("WEBP", [6]), ("TIFF", [3, 6]))
        for n in orientations
    }
    return {
        **{name: (url, UPRIGHT) for name, url in urls.items()},
        **turned,
        "a phone's JPEG": _lossy(as_a_camera_stores_it(6), "JPEG", exif=_exif(6)),
        "a phone's JPEG with a depth map": _lossy(
            UPRIGHT, "MPO", exif=_exif(8), save_all=True, append_images=[_GREY]
        ),
        "broken EXIF": _lossless(UPRIGHT, UPRIGHT, exif=b"Exif\0\0 not a table"),
        "EXIF that is cut short": _lossless(UPRIGHT, UPRIGHT, exif=b"Exif\0\0MM\0*\0"),
        "EXIF behind the pixels": (data_url(_with_exif_last()), UPRIGHT),
        "32-bit TIFF": _lossless(_GREY.convert("I"), _GREY, "TIFF"),
        "CMYK JPEG": _lossy(UPRIGHT.convert("CMYK"), "JPEG"),
        "CMYK TIFF": _lossless(UPRIGHT.convert("CMYK"), UPRIGHT, "TIFF"),
        "greyscale": _lossless(_GREY, _GREY),
        "one bit": _lossless(_GREY.convert("1"), _GREY.convert("1")),
        "16-bit PNG": _lossless(wide, _GREY),
        "16-bit TIFF": _lossless(wide, _GREY, "TIFF"),
        "a palette": _lossless(_PALETTE, _PALETTE),
        "a clear colour": _lossless(_PALETTE, _without_a_colour(), transparency=5),
        "transparency": _lossless(*_with_a_hole(UPRIGHT)),
        "grey with transparency": _lossless(*_with_a_hole(_GREY)),
        "WebP with transparency": _lossless(*_with_a_hole(UPRIGHT), "WEBP", lossless=True),
        "lossy WebP": _lossy(UPRIGHT, "WEBP"),
        "an animated GIF": _lossless(_PALETTE, _PALETTE, "GIF", **frames),
        "BMP": _lossless(UPRIGHT, UPRIGHT, "BMP"),
        "AVIF": _lossy(UPRIGHT, "AVIF"),
    }
