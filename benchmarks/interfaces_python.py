"""interfaces_python.py CALL ARGUMENT...: time one Python entry point.

The last line of output is the time in seconds, excluding imports.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import safe_agent


def time_train(task: str, out: str, steps: str) -> float:
    return _time_call(
        partial(safe_agent.train, task, out, algo="cpo", steps=int(steps), quiet=True)
    )


def time_export(run: str, out: str) -> float:
    return _time_call(partial(safe_agent.export, run, out, minutes=0.001, risk=0.5))


def time_evaluate(bundle: str) -> float:
    return _time_call(partial(safe_agent.evaluate, bundle))


def time_act(caller: str, bundle: str, batch_count: str = "4", *node_options: str) -> float:
    """Return the median duration of a call. `node_options` apply if `caller` is "client"."""
    from baselines import create_baseline_inference, load_valid_observations, start_baseline_server
    from latency import TimedBatch, create_act_batch, create_timed_batch
    from safe_agent_deploy import Client, Controller
    from safe_agent_deploy.bundle.loader import Bundle
    from safe_agent_deploy.node.spawn import spawn_node

    def compute_median(batch: TimedBatch) -> float:
        return statistics.median(seconds for _ in range(int(batch_count)) for seconds in batch())

    measurements, inputs = load_valid_observations(Bundle(bundle))
    if caller == "session":
        return compute_median(
            create_timed_batch(create_baseline_inference(bundle), inputs[:, None])
        )
    if caller == "controller":
        return compute_median(create_act_batch(Controller(bundle), measurements))
    if caller == "socket":
        with start_baseline_server(bundle) as round_trip:
            return compute_median(create_timed_batch(round_trip, inputs))
    with spawn_node(bundle, *node_options) as node:
        with Client(node.endpoint, timeout=1) as client:
            seconds = compute_median(create_act_batch(client, measurements))
        # A clean shutdown completes the recording.
        node.process.terminate()
        node.process.wait()
    return seconds


def _time_call(call: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


if __name__ == "__main__":
    print(globals()[f"time_{sys.argv[1]}"](*sys.argv[2:]))
