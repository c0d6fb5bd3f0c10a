"""The level and message that the bridge publishes on `/diagnostics`."""

from collections.abc import Sequence
from typing import Literal

from safe_agent_deploy.client.status_display import format_headline
from safe_agent_deploy.core.command import Command
from safe_agent_deploy.protocol.messages import StatusResponse

Level = Literal["OK", "WARN", "ERROR"]
"""The names of the constants of `diagnostic_msgs/DiagnosticStatus`."""


def summarize_health(
    status: StatusResponse, problems: Sequence[str], last_command: Command | None
) -> tuple[Level, str]:
    """Return the level and message. `problems` are the bridge's errors, such as a stale topic."""
    reason = last_command.reason if last_command and status.state == "armed" else ""
    warning = status.diagnostics.warning
    message = "; ".join(filter(None, [format_headline(status), *(problems or [reason]), warning]))
    if status.state == "stopped" or problems:
        return "ERROR", message
    return "WARN" if status.state == "disarmed" or reason or warning else "OK", message
