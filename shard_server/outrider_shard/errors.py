import click


class StartupError(click.ClickException):
    """Something that the operator can mend. It ends the command with one line."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


class UnsupportedError(StartupError):
    """One tier cannot serve this model rightly. A later one may."""
