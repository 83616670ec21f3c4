"""Made videos, as files and in requests."""

from fractions import Fraction
from io import BytesIO

import av
import numpy as np

from pictures import data_url, picture

_QUIET = {"libx265": {"x265-params": "log-level=none:pools=none"}}


def scenes(count, width=64, height=48, seed=0):
    """A picture that moves sideways, so that no frame is like another."""
    wide = np.asarray(picture(width + 3 * count, height, seed))
    return [np.ascontiguousarray(wide[:, 3 * at : 3 * at + width]) for at in range(count)]


def clip(frames, fps=10, kind="mp4", codec="libx264", *, times=None, muxing=None, **more):
    """`times` are in milliseconds. `more` has `turn`, `pix_fmt` and the encoder's options."""
    file = BytesIO()
    with av.open(file, "w", kind, options=muxing) as container:
        turn, pix_fmt = more.pop("turn", None), more.pop("pix_fmt", "yuv420p")
        stream = container.add_stream(codec, fps, _QUIET.get(codec, {}) | more)
        (stream.height, stream.width), stream.pix_fmt = frames[0].shape[:2], pix_fmt
        stream.codec_context.thread_count = 1
        unit = stream.codec_context.time_base = Fraction(1, 1000) if times else 1 / Fraction(fps)
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for at, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = times[at] if times else at, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def video_part(file):
    return {"type": "video_url", "video_url": {"url": data_url(file, "video/mp4")}}
