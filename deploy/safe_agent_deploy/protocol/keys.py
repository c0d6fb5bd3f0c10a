"""CURVE keys, stored in a key directory as ZeroMQ certificates.

server.key_secret   the server's key pair
allowed/NAME.key    the allow-list: each client's public key
server.key          the server's public key, for clients
client.key_secret   a client's key pair
clients/NAME/       the last two files for an additional client, to copy to its machine
"""

import functools
import logging
import os
import re
import secrets
import shutil
import tempfile
from pathlib import Path

import zmq
from zmq.auth import create_certificates, load_certificate
from zmq.auth.thread import ThreadAuthenticator

from safe_agent_deploy.core.errors import UserError

_MAX_CERTIFICATE_BYTES = 10_000
_KEY_PATTERN = re.compile(rb"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")
_log = logging.getLogger(__name__)


def generate_keys(directory: Path) -> None:
    """Create keys for a server and one allowed client in a new or empty `directory`."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} is not empty; to add a client, pass --client NAME")
    (directory / "allowed").mkdir(parents=True)
    _create_key_pair(directory / "server.key", directory / "server.key_secret")
    _create_key_pair(directory / "allowed" / "client.key", directory / "client.key_secret")


def add_client(directory: Path, name: str) -> Path:
    """Add a client to the allow-list, and return the key directory for its machine."""
    if not re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII):
        raise UserError(f"a client's name is up to 64 letters, digits, _ and -, got {name!r}")
    _load_public_key(directory / "server.key")
    public_path = directory / "allowed" / f"{name}.key"
    client_directory = directory / "clients" / name
    if public_path.exists() or client_directory.exists():
        raise UserError(f"{directory} already has a client named {name!r}")
    client_directory.mkdir(parents=True)
    shutil.copyfile(directory / "server.key", client_directory / "server.key")
    _create_key_pair(public_path, client_directory / "client.key_secret")
    return client_directory


def create_secure_server[SocketT: zmq.Socket[bytes]](
    socket_class: type[SocketT], socket_type: int, directory: Path
) -> SocketT:
    """Return an unbound CURVE socket that accepts only the clients on the allow-list."""
    public_key, secret_key = _load_key_pair(directory / "server.key_secret")
    allow_list = _AllowList(directory.absolute() / "allowed")
    if not allow_list.load_keys():
        raise UserError(
            f"{directory / 'allowed'} contains no client key, so no client could connect"
        )
    authenticator, domain = _get_authenticator(os.getpid()), secrets.token_hex(8)
    authenticator.configure_curve_callback(domain, allow_list)
    server = socket_class(authenticator.context, socket_type)
    server.curve_publickey = public_key
    server.curve_secretkey = secret_key
    server.curve_server = True
    # Without these options, CURVE accepts any client while no authenticator is running.
    server.zap_domain, server.zap_enforce_domain = domain.encode(), True
    return server


def get_client_options(directory: Path) -> dict[int, bytes]:
    """Return the socket options with which a client authenticates and encrypts."""
    public_key, secret_key = _load_key_pair(directory / "client.key_secret")
    server_key = _load_public_key(directory / "server.key")
    return {
        zmq.CURVE_PUBLICKEY: public_key,
        zmq.CURVE_SECRETKEY: secret_key,
        zmq.CURVE_SERVERKEY: server_key,
    }


class _AllowList:
    """Reloaded at each handshake, so that deleting a key rejects that client's next connection."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load_keys(self) -> set[bytes]:
        public_keys = set()
        for path in self._directory.glob("*.key"):
            try:
                public_keys.add(_load_public_key(path))
            except UserError as error:
                _log.warning("%s", error)
        return public_keys

    def callback(self, domain: str, key: bytes) -> bool:
        return key in self.load_keys()


@functools.cache
def _get_authenticator(pid: int) -> ThreadAuthenticator:
    """Cached by `pid`: a context allows one authenticator, and neither survives a fork."""
    error_logger = logging.Logger("zmq.auth", logging.ERROR)
    authenticator = ThreadAuthenticator(zmq.Context(), log=error_logger)
    authenticator.start()
    return authenticator


def _create_key_pair(public_path: Path, secret_path: Path) -> None:
    # Created in a private directory, so that the secret is never readable by others.
    with tempfile.TemporaryDirectory(dir=secret_path.parent) as private_directory:
        new_public_path, new_secret_path = map(Path, create_certificates(private_directory, "new"))
        new_secret_path.chmod(0o600)
        new_secret_path.rename(secret_path)
        shutil.move(new_public_path, public_path)


def _load_public_key(path: Path) -> bytes:
    return _load_certificate(path)[0]


def _load_key_pair(path: Path) -> tuple[bytes, bytes]:
    public_key, secret_key = _load_certificate(path)
    if path.stat().st_mode & 0o077:
        raise UserError(f"{path} is accessible to other users; run chmod 600 on it")
    if not (
        secret_key
        and _KEY_PATTERN.fullmatch(secret_key)
        and zmq.curve_public(secret_key) == public_key
    ):
        raise UserError(f"{path} contains no valid secret key")
    return public_key, secret_key


def _load_certificate(path: Path) -> tuple[bytes, bytes | None]:
    try:
        if not path.is_file():
            raise UserError(
                f"{path} is missing; create a key directory with `safe-node keygen DIR`"
            )
        if path.stat().st_size <= _MAX_CERTIFICATE_BYTES:
            public_key, secret_key = load_certificate(path)
            if _KEY_PATTERN.fullmatch(public_key):
                return public_key, secret_key
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except (ValueError, IndexError):
        pass
    raise UserError(f"{path} is not a ZeroMQ certificate")
