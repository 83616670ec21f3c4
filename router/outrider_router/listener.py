"""The socket that HTTP is served on."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from outrider_router.errors import StartupError


class Listener:
    """Binds at once, so that a port in use is found before the model loads."""

    def __init__(self, hostname: str, port: int) -> None:
        self._name = f"{hostname} port {port}"
        self.socket = socket.socket(socket.AF_INET6 if ":" in hostname else socket.AF_INET)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with self._explained():
            self.socket.bind((hostname, port))

    def open(self) -> None:
        """Until now, connections are refused."""
        with self._explained():
            self.socket.listen(socket.SOMAXCONN)

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
            self.socket.close()
            cause = getattr(error, "strerror", None) or error
            raise StartupError(f"cannot listen on {self._name}: {cause}") from error
