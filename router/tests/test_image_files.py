"""Pictures as phones and cameras write them: HEIC, and JPEG without its end marker."""

import struct

import numpy as np
import pytest
from PIL import Image

from outrider_router.errors import MediaError
from outrider_router.inputs.media import decoding
from photos import as_a_camera_stores_it, heic
from pictures import file_of, picture

UPRIGHT = picture(150, 100, 3)
SMALL = picture(41, 35)
JPEGS = {
    "baseline": {},
    "optimized": {"optimize": True},
    "progressive": {"progressive": True},
    "restart markers": {"restart_marker_blocks": 2},
    "a thumbnail": {"comment": file_of(picture(8, 8), "JPEG")},
}


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_a_tiled_heic_is_turned_upright_once(orientation):
    file = heic(as_a_camera_stores_it(orientation, UPRIGHT), orientation)
    assert b"grid" in file
    assert decoding.read_size(file) == (100, 150)
    errors = np.asarray(decoding.decode(file), int) - np.asarray(UPRIGHT)
    assert np.abs(errors).mean() < 4


def test_a_heic_is_measured_by_its_header_and_refused_if_cut_short(monkeypatch):
    file = heic(UPRIGHT)
    with pytest.raises(MediaError, match="cannot be decoded"):
        decoding.decode(file[:-200])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**6)
    size = b"ispe" + bytes(4) + struct.pack(">II", 150, 100)
    with pytest.raises(MediaError, match="--max-image-pixels"):
        decoding.read_size(file.replace(size, size[:8] + struct.pack(">II", 3000, 2000)))


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("options", JPEGS.values(), ids=JPEGS)
def test_a_jpeg_may_lack_its_end_marker_but_nothing_of_its_picture(options, mode):
    file = file_of(SMALL.convert(mode), "JPEG", **options)
    whole = decoding.decode(file).tobytes()
    for missing in (1, 2):
        assert decoding.decode(file[:-missing]).tobytes() == whole
    start = file.index(b"\xff\xdb", len(options.get("comment", b"")))
    at_markers = [at for at in range(start, len(file) - 4) if file[at] == 0xFF]
    for end in {*at_markers, *range(start, len(file) - 4, 17)}:
        with pytest.raises(MediaError):
            decoding.decode(file[:end])
