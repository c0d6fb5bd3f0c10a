"""A minimal rclpy policy node, and a client that times it. latency.py starts this script.

For each line of observations on standard input, it prints the seconds of each round trip.
"""

import array
import json
import subprocess
import sys
import time
from typing import Any

import numpy as np
import rclpy
from rclpy.executors import SingleThreadedExecutor
from std_msgs.msg import Float32MultiArray

from baselines import create_baseline_inference


def create_node(name: str, input_topic: str, output_topic: str, callback: Any) -> tuple[Any, Any]:
    rclpy.init()
    node, executor = rclpy.create_node(name), SingleThreadedExecutor()
    node.create_subscription(Float32MultiArray, input_topic, callback, 1)
    executor.add_node(node)
    return node.create_publisher(Float32MultiArray, output_topic, 1), executor


def serve_policy(path: str) -> None:
    infer = create_baseline_inference(path)

    def publish_action(message: Any) -> None:
        action = infer(np.frombuffer(message.data, np.float32)[None])[0]
        publisher.publish(Float32MultiArray(data=array.array("f", action.tobytes())))

    publisher, executor = create_node("policy", "observation", "action", publish_action)
    executor.spin()


def measure_round_trips() -> None:
    replies: list[Any] = []
    publisher, executor = create_node("robot", "action", "observation", replies.append)

    def round_trip(row: list[float]) -> float | None:
        """Return the duration in seconds, or None on a timeout, as during DDS discovery."""
        replies.clear()
        start_time = time.perf_counter()
        publisher.publish(Float32MultiArray(data=array.array("f", row)))
        while not replies and time.perf_counter() < start_time + 1:
            executor.spin_once(1)
        return time.perf_counter() - start_time if replies else None

    for line in sys.stdin:
        rows = json.loads(line)
        if not any(round_trip(rows[0]) for _ in range(30)):
            sys.exit("the rclpy node did not reply")
        print(json.dumps([seconds for seconds in map(round_trip, rows) if seconds]), flush=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        serve_policy(sys.argv[1])
    else:
        with subprocess.Popen([sys.executable, *sys.argv, "policy"], stdout=sys.stderr) as node:
            try:
                measure_round_trips()
            finally:
                node.kill()
