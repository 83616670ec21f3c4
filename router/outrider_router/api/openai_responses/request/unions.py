"""Unions of bodies that are told apart by `type`, and that refuse any other type by its name."""

from collections.abc import Callable, Collection
from typing import Any

from pydantic import BeforeValidator, Discriminator

from outrider_router.api.bodies import field_error

_MAX_QUOTED_CHARS = 64


def by_type(
    kinds: Collection[str], default: Callable[[dict[str, Any]], str], advice: str = ""
) -> tuple[Discriminator, BeforeValidator]:
    """For `Annotated`. Each member has the tag `<kind>`. `default` names one that has no type."""

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object")
        kind = value.get("type") or default(value)
        if not isinstance(kind, str) or kind not in kinds:
            name, known = str(kind)[:_MAX_QUOTED_CHARS], ", ".join(kinds)
            raise field_error("type", f"{name} is not supported; use one of {known}{advice}")
        return value | {"type": kind}

    def tag(value: Any) -> str:
        return f"<{value['type'] if isinstance(value, dict) else value.type}>"

    return Discriminator(tag), BeforeValidator(check)
