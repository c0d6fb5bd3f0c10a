"""The `safe-node` command. Each subcommand imports what it needs, so that `stop` starts fast."""

from __future__ import annotations

import gc
import logging
import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from safe_agent_deploy import DEFAULT_ENDPOINT
from safe_agent_deploy.cli.terminal import CommandLineParser, print_json

if TYPE_CHECKING:
    from safe_agent_deploy.bundle.loader import Bundle
    from safe_agent_deploy.node.server import NodeServer

_OPERATION_HELP = {
    "status": "show the node's state",
    "arm": "let the policy command the robot",
    "disarm": "command the fallback until the next arm",
    "stop": "command the fallback until a reset",
    "reset": "clear a stop, and leave the node disarmed",
    "swap": "serve another bundle for the same robot; not while armed",
}
_SWAP_TIMEOUT_SECONDS = 30.0
_KEYS_HELP = "a directory from `safe-node keygen`; required for non-loopback addresses"


def main() -> int:
    """Run `safe-node` and return its exit status."""
    parser = CommandLineParser(
        "safe-node", "Serve an exported policy behind its guards and safety monitor."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="operation")

    def add_command(name: str, summary: str, handler: object) -> ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(command=handler)
        return subparser

    serve_parser = add_command("serve", "serve a bundle; the node starts disarmed", _run_serve)
    _add_server_arguments(serve_parser)
    for operation, summary in _OPERATION_HELP.items():
        _add_request_arguments(add_command(operation, summary, _run_control_request), operation)

    inspect_parser = add_command("inspect", "validate a bundle and show its manifest", _run_inspect)
    inspect_parser.add_argument("bundle", metavar="POLICY.onnx")
    inspect_parser.add_argument("--json", action="store_true", help="print the manifest as JSON")

    replay_parser = add_command("replay", "replay a recording; exit 1 if it differs", _run_replay)
    replay_parser.add_argument("recording", metavar="FILE.mcap", type=Path)
    replay_parser.add_argument("bundle", metavar="POLICY.onnx")
    replay_parser.add_argument("--json", action="store_true", help="print the result as JSON")

    keygen_parser = add_command("keygen", "generate keys for non-loopback addresses", _run_keygen)
    keygen_parser.add_argument("directory", metavar="DIR", type=Path)
    keygen_parser.add_argument("--client", metavar="NAME", help="add a client to the keys in DIR")

    ros_parser = add_command(
        "ros", "serve a bundle to ROS 2 topics; the node starts disarmed", _run_ros
    )
    _add_server_arguments(ros_parser)
    ros_parser.add_argument("map", metavar="MAP.yaml", type=Path)
    ros_parser.add_argument(
        "--check", action="store_true", help="check and show the map; needs no ROS"
    )
    ros_parser.epilog = "Arguments from --ros-args to the next -- or the end are passed to ROS 2."
    if sys.argv[1:2] == ["ros"]:
        sys.argv, ros_arguments = _split_ros_arguments(sys.argv)
        ros_parser.set_defaults(ros_arguments=ros_arguments)
    return parser.run()


def _split_ros_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return this program's arguments, and the sections from `--ros-args` to `--` or the end."""
    own_arguments: list[str] = []
    ros_arguments: list[str] = []
    is_ros_section = False
    for argument in arguments:
        is_ros_section |= argument == "--ros-args"
        (ros_arguments if is_ros_section else own_arguments).append(argument)
        is_ros_section &= argument != "--"
    return own_arguments, ros_arguments


def _add_server_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", metavar="POLICY.onnx")
    add(
        "--bind",
        default=DEFAULT_ENDPOINT,
        metavar="ENDPOINT",
        help="tcp://HOST:PORT (0 for any free port) or ipc://PATH; default: %(default)s",
    )
    add("--keys", metavar="DIR", help=_KEYS_HELP)
    add("--publish", metavar="ENDPOINT", help="topic endpoint; default: derived from --bind")
    add("--record", metavar="FILE.mcap", type=Path, help="record every decision")
    add("--record-limit", metavar="MB", type=int, default=1000, help="default: %(default)s")
    add(
        "--state-directory",
        metavar="DIR",
        type=Path,
        help="where a stop is stored across restarts; default: ~/.local/state/safe-agent",
    )
    add("--shadow", action="store_true", help="decide and record, but command nothing")
    add("--blend", metavar="SECONDS", type=float, default=0.0, help="blend in after arming")
    add("--allow-over-budget", action="store_true", help="serve a bundle marked over budget")
    add("--quiet", action="store_true", help="do not log changes of state")


def _add_request_arguments(parser: ArgumentParser, operation: str) -> None:
    add = parser.add_argument
    if operation == "swap":
        add("bundle", metavar="POLICY.onnx", type=Path, help="a path on the node's machine")
    add("--node", default=DEFAULT_ENDPOINT, metavar="ENDPOINT", help="default: %(default)s")
    add("--keys", metavar="DIR", help=_KEYS_HELP)
    add("--json", action="store_true", help="print JSON")
    if operation == "status":
        add("--watch", action="store_true", help="follow the node's topics until interrupted")


def _start_server(arguments: Namespace, bundle: Bundle) -> tuple[NodeServer, threading.Event]:
    """Return a bound server, and the event that SIGINT and SIGTERM set to shut it down."""
    from safe_agent_deploy.node.node import NodeOptions
    from safe_agent_deploy.node.server import NodeServer, NodeServerConfig

    shutdown = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: shutdown.set())
    level = logging.WARNING if arguments.quiet else logging.INFO
    logging.basicConfig(level=level, format="%(asctime)s %(message)s")
    options = NodeOptions(arguments.shadow, arguments.blend, arguments.allow_over_budget)
    recording = arguments.record, 10**6 * arguments.record_limit
    config = NodeServerConfig(
        arguments.bind, arguments.keys, arguments.publish, *recording, arguments.state_directory
    )
    server = NodeServer(bundle, options, config)
    # A full collection would traverse every imported object, and exceed a short control period.
    gc.freeze()
    notes = " (OVER BUDGET)" * bundle.manifest.over_budget + " in shadow mode" * options.shadow
    print(f"Serving {bundle.spec.task}{notes}, {server.state}, on {server.endpoint}", flush=True)
    return server, shutdown


def _run_serve(arguments: Namespace) -> None:
    from safe_agent_deploy.bundle.loader import Bundle

    server, shutdown = _start_server(arguments, Bundle(arguments.bundle))
    with server:
        server.run(shutdown)


def _run_ros(arguments: Namespace) -> None:
    from safe_agent_deploy.bundle.loader import Bundle
    from safe_agent_deploy.ros import import_bridge
    from safe_agent_deploy.ros.mapping import load_map

    bundle = Bundle(arguments.bundle)
    robot_map = load_map(arguments.map, bundle.spec, bundle.manifest.task)
    if arguments.check:
        print(robot_map.describe())
        return
    run_bridge = import_bridge(robot_map, arguments.ros_arguments)
    server, shutdown = _start_server(arguments, bundle)
    with server:
        run_bridge(server, arguments.keys, shutdown)


def _run_control_request(arguments: Namespace) -> None:
    from safe_agent_deploy.client import status_display
    from safe_agent_deploy.client.control_requests import send_control_request

    endpoint, operation, keys = arguments.node, arguments.operation, arguments.keys
    if operation == "status" and arguments.watch:
        return status_display.watch_status(endpoint, keys, arguments.json)
    if operation == "swap":
        path = str(arguments.bundle.absolute())
        status = send_control_request(endpoint, operation, 0, path, _SWAP_TIMEOUT_SECONDS, keys)
    else:
        status = send_control_request(endpoint, operation, keys=keys)
    if arguments.json:
        return print_json(status)
    if operation in ("status", "swap"):
        return print(status_display.format_status(status))
    return print(status_display.format_headline(status))


def _run_inspect(arguments: Namespace) -> None:
    from safe_agent_deploy.bundle.loader import Bundle

    bundle = Bundle(arguments.bundle)
    if arguments.json:
        print_json(bundle.manifest)
    else:
        print(f"{bundle.manifest.describe()}\nChecksum {bundle.checksum}")


def _run_replay(arguments: Namespace) -> None:
    from safe_agent_deploy.bundle.loader import Bundle
    from safe_agent_deploy.node.replay import replay_recording

    result = replay_recording(arguments.recording, Bundle(arguments.bundle))
    if arguments.json:
        print_json(result)
    else:
        print(result.describe())
    if result.different or result.is_corrupt:
        raise SystemExit(1)


def _run_keygen(arguments: Namespace) -> None:
    from safe_agent_deploy.protocol import keys

    directory, client_name = arguments.directory, arguments.client
    if client_name is None:
        keys.generate_keys(directory)
        print(f"Generated keys for a server and one client. Pass --keys {directory} to both.")
        print("A client on another machine needs only server.key and client.key_secret.")
    else:
        directory = keys.add_client(directory, client_name)
        print(f"Allowed {client_name}. Move {directory} to its machine, and pass that as --keys.")
