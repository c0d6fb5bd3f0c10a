"""The node's topics, on a socket that drops messages for a slow subscriber."""

from pathlib import Path

import msgspec
import zmq

from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.protocol import transport
from safe_agent_deploy.protocol.events import Event
from safe_agent_deploy.protocol.topics import TOPIC_NAMES, TopicFormatter

_MAX_SUBSCRIPTION_BYTES = 1000
_MAX_SUBSCRIPTIONS_PER_READ = 64


def get_default_topic_endpoint(endpoint: str) -> str:
    """Return the default topic endpoint for a node on `endpoint`."""
    if endpoint.startswith("ipc://"):
        return f"ipc://{Path(endpoint.removeprefix('ipc://')).absolute()}.topics"
    return f"{endpoint.rpartition(':')[0]}:0"


class Publisher:
    """Uses an XPUB, which reports subscriptions, so that an unread topic is never encoded."""

    def __init__(self, endpoint: str, keys: transport.KeyDirectory, spec: Spec) -> None:
        self._socket = transport.listen(endpoint, keys, _MAX_SUBSCRIPTION_BYTES, zmq.XPUB)
        self.endpoint = transport.get_bound_endpoint(self._socket)
        self._formatter = TopicFormatter(spec)
        self._prefixes: set[bytes] = set()
        self._topics: set[str] = set()
        self.has_step_subscribers = False

    def read_subscriptions(self) -> None:
        """Apply pending subscribe and unsubscribe messages, without blocking."""
        for _ in range(_MAX_SUBSCRIPTIONS_PER_READ):
            if not transport.is_readable(self._socket):
                return
            frame = self._socket.recv()
            flag, prefix = frame[:1], frame[1:]
            if flag == b"\0":
                self._prefixes.discard(prefix)
            elif flag == b"\1" and any(name.encode().startswith(prefix) for name in TOPIC_NAMES):
                self._prefixes.add(prefix)
            prefixes = tuple(self._prefixes)
            self._topics = {name for name in TOPIC_NAMES if name.encode().startswith(prefixes)}
            self.has_step_subscribers = bool(self._topics - {"state", "diagnostics"})

    def publish(self, event: Event) -> None:
        """Send the messages for `event` on the subscribed topics."""
        for name, message in self._formatter.get_messages(event) if self._topics else []:
            if name in self._topics:
                transport.send_reply(self._socket, name.encode(), msgspec.json.encode(message))

    def close(self) -> None:
        """Close the socket, and discard unsent messages."""
        self._socket.close()
