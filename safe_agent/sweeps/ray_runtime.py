"""Starting a private Ray instance or joining a cluster. No other module uses Ray's private API."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._private.utils import get_num_cpus
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from safe_agent_deploy.core.errors import UserError

_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def connect_ray(address: str | None) -> Iterator[None]:
    """Connect to the cluster at `address` (HOST:PORT), or to a private instance if it is None."""
    if ray.is_initialized():
        raise UserError("this process is already connected to Ray; call ray.shutdown() first")
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        if address is None:
            stack.enter_context(isolate_ray())
            # Ray respects a container's CPU quota, but not the affinity mask that `taskset` sets.
            cpu_count = min(int(get_num_cpus()), len(os.sched_getaffinity(0)))
            options |= {"num_cpus": cpu_count, "include_dashboard": False}
        else:
            _require_listener(address)
        stack.callback(ray.shutdown, wait_for_processes=True)
        try:
            ray.init(address or "local", **options)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            action = f"join the Ray cluster at {address}" if address else "start Ray"
            raise UserError(f"cannot {action}: {' '.join(str(error).split())}") from None
        yield


@contextmanager
def isolate_ray() -> Iterator[None]:
    """Make a Ray instance bind to loopback, require a token and open no external connection."""
    variables = {
        # Despite its name, this applies on every platform. Without it, Ray replaces 127.0.0.1 with
        # the address of the default route, and listens on every interface.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Other users of this machine can reach loopback too.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    with ExitStack() as stack:
        stack.callback(_reload_token)
        stack.enter_context(patch.dict(os.environ, variables))
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # With the dashboard and usage statistics disabled, Ray still starts this server, which
        # queries the cloud providers' metadata addresses. No option prevents that.
        stack.enter_context(patch.object(Node, "start_api_server"))
        _reload_token()
        yield


def _reload_token() -> None:
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def _require_listener(address: str) -> None:
    """Fail quickly if `address` is unreachable; Ray would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port and parts.netloc == address):
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_SECONDS).close()
    except ValueError:
        raise UserError(f"expected the Ray head's address as HOST:PORT, got {address!r}") from None
    except OSError as error:
        raise UserError(f"cannot connect to Ray at {address}: {error.strerror or error}") from None
