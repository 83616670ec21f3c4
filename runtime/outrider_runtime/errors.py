"""The errors that end a command."""


class StartupError(Exception):
    """A problem that the operator can fix. It ends the command with one line and no traceback."""

    def __init__(self, message: str) -> None:
        self.message = " ".join(message.split())
        super().__init__(self.message)
