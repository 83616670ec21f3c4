"""The socket that HTTP is served on."""

import errno
import os
import socket
from pathlib import Path
from typing import Self

from outrider_runtime.errors import StartupError
from outrider_runtime.sockets import is_in_use


class Listener:
    """A listening TCP or Unix socket, which processes may inherit from each other."""

    def __init__(self, listening: socket.socket, path: Path | None, *, owns_path: bool) -> None:
        self.socket = listening
        self.path = path
        self._owns_path = owns_path

    @classmethod
    def open(cls, hostname: str, port: int, path: Path | None) -> Self:
        """On `path` if it is given. Connections wait until someone serves them."""
        try:
            listening = _on_port(hostname, port) if path is None else _on_path(path)
        except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
            cause = getattr(error, "strerror", None) or error
            address = path or f"{hostname} port {port}"
            raise StartupError(f"cannot listen on {address}: {cause}") from error
        return cls(listening, path, owns_path=True)

    @classmethod
    def inherit(cls, fd: int, path: Path | None) -> Self:
        os.set_inheritable(fd, False)
        return cls(socket.socket(fileno=fd), path, owns_path=False)

    @property
    def url(self) -> str:
        if self.path is not None:
            return f"unix:{self.path}"
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def close(self) -> None:
        self.socket.close()
        if self.path is not None and self._owns_path:
            self.path.unlink(missing_ok=True)


def _on_port(hostname: str, port: int) -> socket.socket:
    listening = socket.socket(socket.AF_INET6 if ":" in hostname else socket.AF_INET)
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listening.bind((hostname, port))
    listening.listen(socket.SOMAXCONN)
    return listening


def _on_path(path: Path) -> socket.socket:
    """For its owner and its group. One that a killed server has left is replaced."""
    if path.exists() and not path.is_socket():
        raise OSError(errno.EEXIST, "it exists, and is no socket")
    if is_in_use(str(path)):
        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
    # Bound under another name, which is the one that a router's event loop deletes as it ends.
    temporary = Path(f"{path}~")
    if temporary.is_socket():
        temporary.unlink()
    listening = socket.socket(socket.AF_UNIX)
    listening.bind(str(temporary))
    temporary.chmod(0o660)
    listening.listen(socket.SOMAXCONN)
    temporary.rename(path)
    return listening
