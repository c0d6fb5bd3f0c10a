"""The ROS 2 bridge. Only `bridge` imports ROS, which the user installs."""

import functools
import importlib
import threading
from collections.abc import Callable, Sequence

from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.node.server import NodeServer
from safe_agent_deploy.protocol.transport import KeyDirectory
from safe_agent_deploy.ros.mapping import RobotMap


def import_bridge(
    robot_map: RobotMap, ros_arguments: Sequence[str]
) -> Callable[[NodeServer, KeyDirectory, threading.Event], None]:
    """Import ROS and the map's message types, and return `run_bridge` bound to them.

    Raises:
        UserError: ROS 2 cannot be imported.
    """
    try:
        from safe_agent_deploy.ros.bridge import run_bridge

        message_types = {
            name: getattr(importlib.import_module(f"{package}.msg"), name)
            for name, package in robot_map.packages.items()
        }
    except ImportError as error:
        raise UserError(
            f"ROS 2 cannot be imported ({error}); source its setup.bash, and install safe-agent "
            "for the same Python"
        ) from None
    return functools.partial(run_bridge, robot_map, message_types, ros_arguments)
