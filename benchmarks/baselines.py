"""Baselines for the runtime's benchmarks: onnxruntime and ZeroMQ, without the runtime."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import zmq

from safe_agent_deploy import Controller
from safe_agent_deploy.bundle.loader import INPUT_NAME, OUTPUT_NAMES, Bundle
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import NoValidPositionError

_OBSERVATION_COUNT, _RELATIVE_NOISE = 256, 1e-4


def create_baseline_inference(path: str) -> Callable[[Floats], list[Floats]]:
    """Return a function that calls `session.run` on one thread, for all outputs."""
    session = Bundle(path).network._session
    return lambda inputs: session.run(OUTPUT_NAMES, {INPUT_NAME: inputs})


def load_valid_observations(bundle: Bundle) -> tuple[Floats, Floats]:
    """Return measurements and network inputs that the policy commands on when they are cycled.

    They are the test vectors, repeated with noise because constant readings would latch a stop.
    """
    vectors = np.array(bundle.manifest.test_vectors.inputs)
    inputs = np.resize(vectors, (_OBSERVATION_COUNT, vectors.shape[1]))
    inputs *= np.random.default_rng(0).normal(1, _RELATIVE_NOISE, inputs.shape)
    inputs = inputs.astype(np.float32)
    controller = Controller(bundle.path, allow_over_budget=True)
    while len(inputs):
        measurements = inputs[:, : len(bundle.spec.labels)].copy()
        if (index := _find_first_intervention(controller, measurements)) is None:
            return measurements, inputs
        inputs = np.delete(inputs, index, axis=0)
    sys.exit("the policy commands on none of this bundle's test vectors")


def _find_first_intervention(controller: Controller, measurements: Floats) -> int | None:
    """Run two cycles, because the observation history makes the source depend on the order."""
    controller.reset()
    controller.arm()
    indices: list[int] = [*range(len(measurements))]
    for index in indices * 2:
        try:
            command = controller.act(measurements[index], elapsed=controller.spec.period)
        except NoValidPositionError:
            return index
        if command.source != "policy":
            return index
    return None


@contextmanager
def start_baseline_server(path: str) -> Iterator[Callable[[Floats], Floats]]:
    """Yield a function that makes a round trip to a REP socket in another process."""
    with subprocess.Popen([sys.executable, __file__, path], stdout=subprocess.PIPE) as process:
        assert process.stdout
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REQ)
        socket.connect(process.stdout.readline().decode().strip())

        def round_trip(inputs: Floats) -> Floats:
            socket.send(inputs.tobytes())
            return np.frombuffer(socket.recv(), np.float32)

        try:
            yield round_trip
        finally:
            socket.close(0)
            process.kill()


def _serve(path: str) -> None:
    infer = create_baseline_inference(path)
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
    socket.bind("tcp://127.0.0.1:0")
    print(socket.get_string(zmq.LAST_ENDPOINT), flush=True)
    while True:
        socket.send(infer(np.frombuffer(socket.recv(), np.float32)[None])[0].tobytes())


if __name__ == "__main__":
    _serve(sys.argv[1])
