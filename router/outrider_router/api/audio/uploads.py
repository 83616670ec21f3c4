"""Reads an uploaded file into memory, under limits of its own: it is far larger than any JSON."""

import asyncio
import gc
import io
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import HTTPException, Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from outrider_router.api.body_reader import check_encoding, receive_in_time
from outrider_router.errors import AudioError, InvalidRequestError, OverloadedError
from outrider_router.inputs.memory_budgets import UPLOADS

_MIN_BUDGET_BYTES = 1 << 30
_SMALL_BYTES = 1 << 20  # never refused as surplus
_COLLECTED_BYTES = 16 << 20
_SECONDS_TO_REPORT_ERROR = 0.1
_MAX_FIELDS = 64
_MAX_TEXT_BYTES = 256 << 10  # of a form's headers and other fields


class UploadReader:
    """The uploads of all open requests may hold twice the largest one's bytes."""

    def __init__(self, limit_bytes: int, grace_seconds: float) -> None:
        self._limit_bytes, self._grace_seconds = limit_bytes, grace_seconds

    @asynccontextmanager
    async def read(self, request: Request, write: Callable[[bytes], object]) -> AsyncIterator[None]:
        """Gives the body to `write`. It counts against the budget until the block is left."""
        size, budget = 0, max(2 * self._limit_bytes, _MIN_BUDGET_BYTES)

        def take(chunk: bytes) -> None:
            nonlocal size
            size += len(chunk)
            UPLOADS.add(len(chunk))
            self._check_size(size)
            if size > _SMALL_BYTES and UPLOADS.is_over(budget):
                raise OverloadedError("too many large recordings are open at once")
            write(chunk)

        check_encoding(request.headers)
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            await receive_in_time(request, take, self._grace_seconds)
            yield
        except BaseException:
            if size > _COLLECTED_BYTES:  # the error's traceback holds the file in a cycle
                asyncio.get_running_loop().call_later(_SECONDS_TO_REPORT_ERROR, gc.collect)
            raise
        finally:
            UPLOADS.add(-size)

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._limit_bytes:
            raise AudioError(f"the upload is over {self._limit_bytes} bytes (--max-audio-bytes)")


class MultipartForm:
    """A form with one `file`. Starlette's parser would write a large file to the disk."""

    def __init__(self, content_type: str) -> None:
        kind, options = parse_options_header(content_type)
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise HTTPException(415, "send multipart/form-data, as curl -F file=@FILE does")
        self._fields: list[tuple[str, io.BytesIO]] = []
        self._header = (bytearray(), bytearray())
        self._text_bytes = 0
        self._is_complete = False
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_part_begin": self._begin_field,
                    "on_header_field": lambda *piece: self._header[0].extend(self._text(*piece)),
                    "on_header_value": lambda *piece: self._header[1].extend(self._text(*piece)),
                    "on_header_end": self._end_header,
                    "on_part_data": self._add_to_field,
                    "on_end": self._end,
                },
            )
        except FormParserError:
            raise InvalidRequestError("the form's boundary is not valid") from None

    def write(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except FormParserError:
            raise InvalidRequestError("the body is not a valid multipart form") from None

    def fields(self) -> dict[str, bytes | str | list[str]]:
        """`file` is bytes, and a field whose name ends in [] is a list. Empty fields are unset."""
        if not self._is_complete:
            raise InvalidRequestError("the multipart form ends before its closing boundary")
        files = [content.getvalue() for name, content in self._fields if name == "file"]
        if len(files) > 1:
            raise InvalidRequestError("file: send one file in each request")
        texts: dict[str, str] = {}
        lists: dict[str, list[str]] = {}
        for name, content in self._fields:
            if name != "file" and (text := content.getvalue().decode(errors="replace")):
                key, bracket, _ = name.partition("[")
                if bracket:
                    lists.setdefault(key, []).append(text)
                else:
                    texts[key] = text
        return {**texts, **lists, **({"file": files[0]} if files else {})}

    def close(self) -> None:
        """Frees the file now. The parser's callbacks keep this object in a cycle."""
        self._fields.clear()

    def _begin_field(self) -> None:
        if len(self._fields) == _MAX_FIELDS:
            raise InvalidRequestError(f"the form has over {_MAX_FIELDS} fields")
        self._fields.append(("", io.BytesIO()))

    def _end_header(self) -> None:
        (key, value), self._header = self._header, (bytearray(), bytearray())
        if key.lower() == b"content-disposition":
            name = parse_options_header(bytes(value))[1].get(b"name", b"")
            self._fields[-1] = (name.decode("latin-1"), self._fields[-1][1])

    def _add_to_field(self, data: bytes, start: int, end: int) -> None:
        name, content = self._fields[-1]
        content.write(data[start:end] if name == "file" else self._text(data, start, end))

    def _text(self, data: bytes, start: int, end: int) -> bytes:
        self._text_bytes += end - start
        if self._text_bytes > _MAX_TEXT_BYTES:
            raise InvalidRequestError(
                f"the form has over {_MAX_TEXT_BYTES} bytes outside the field named file"
            )
        return data[start:end]

    def _end(self) -> None:
        self._is_complete = True
