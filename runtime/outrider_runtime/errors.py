"""The error that ends a command."""


class StartupError(Exception):
    """A problem that the operator can fix. It ends the command with one line and no traceback."""

    def __init__(self, message: str, max_shards: int | None = None) -> None:
        """`max_shards` is a tensor parallel size at which the model would start."""
        self.message, self.max_shards = " ".join(message.split()), max_shards
        super().__init__(self.message)
