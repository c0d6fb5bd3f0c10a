"""install_check.py BUNDLE: serve it, and compare the node's actions with its test vectors.

install.py runs this without the training libraries. The task must have no observation history.
"""

import sys

import numpy as np

from safe_agent_deploy import Client
from safe_agent_deploy.bundle.loader import Bundle
from safe_agent_deploy.node.spawn import spawn_node


def main(path: str) -> None:
    bundle = Bundle(path)
    vectors, checked_count = bundle.manifest.test_vectors, 0
    with (
        spawn_node(path, "--allow-over-budget") as node,
        Client(node.endpoint, timeout=1) as client,
    ):
        client.arm()
        for observation, expected in zip(vectors.inputs, vectors.outputs["action"], strict=True):
            command = client.act(observation, elapsed=bundle.spec.period)
            if command.source == "policy":
                np.testing.assert_allclose(command.action, expected, atol=1e-3)
                checked_count += 1
    assert checked_count, "the policy commanded on none of the test vectors"


if __name__ == "__main__":
    main(sys.argv[1])
