"""A recording in a message, as Chat Completions and Responses both have it."""

from pydantic import Field

from outrider_router.api.bodies import Body


class InputAudio(Body):
    """A recording's file. Its content tells its format."""

    data: str = Field(description="In base64, or a URL.")
    format: str | None = None

    @property
    def url(self) -> str:
        return self.data if ":" in self.data[: len("https:")] else f"data:;base64,{self.data}"
