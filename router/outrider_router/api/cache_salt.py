"""Finds a request's `cache_salt`, wherever the client has put it."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field, model_validator

from outrider_router.api.bodies import Body, field_error

# TGI's and Vertex AI's options go in the first. The second is an argument of OpenAI's SDK, which
# other clients send as it is.
_NESTS = ("parameters", "extra_body")


def only_salt(salts: Iterable[Any]) -> Any:
    """To choose between two would put a request in a cache that one of its senders did not mean."""
    first, *others = [salt for salt in salts if salt is not None] or [None]
    if any(other != first for other in others):
        raise field_error("cache_salt", "is given twice, with different values")
    return first


class SaltedBody(Body):
    """A body that generates. Its salt is never dropped, which would silently share its prompts."""

    cache_salt: str | None = Field(
        default=None,
        min_length=1,
        max_length=1024,
        description="Cached prefixes are shared only among requests with the same salt.",
    )

    @model_validator(mode="before")
    @classmethod
    def _lift_salt(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        places = [fields, *(nest for key in _NESTS if isinstance(nest := fields.get(key), dict))]
        salt = only_salt(place.get("cache_salt") for place in places)
        return fields if salt is None else fields | {"cache_salt": salt}
