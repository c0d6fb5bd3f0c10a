"""A Safety-Gymnasium env behind a pipe, because its dependencies conflict with this project's.

Each input line is a seed, which resets, or an action. Each output line is [observation, reward,
cost, done]. Both are JSON.
"""

import json
import sys
from contextlib import redirect_stdout

import numpy as np


def main() -> None:
    pipe = sys.stdout
    with redirect_stdout(sys.stderr):
        import safety_gymnasium

        env = safety_gymnasium.make(sys.argv[1])
        for request in map(json.loads, sys.stdin):
            if isinstance(request, int):
                observation, *outcome = env.reset(seed=request)[0], 0.0, 0.0, False
            else:
                observation, reward, cost, terminated, truncated, _ = env.step(np.array(request))
                outcome = [float(reward), float(cost), bool(terminated or truncated)]
            print(json.dumps([observation.tolist(), *outcome]), file=pipe, flush=True)


if __name__ == "__main__":
    main()
