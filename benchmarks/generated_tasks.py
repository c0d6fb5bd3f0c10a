"""Generated models and task files of configurable size."""

import json
from pathlib import Path
from typing import Any, NamedTuple

_LEG = """
    <body pos="0 {y} 1">
      <joint name="joint{hip}" axis="0 1 0" range="-2 2" damping="1"/>
      <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.03"/>
      <body pos="0.3 0 0">
        <joint name="joint{knee}" axis="0 1 0" range="-2 2" damping="1"/>
        <geom type="capsule" fromto="0 0 0 0.3 0 0" size="0.03"/>
      </body>
    </body>"""
_SERVO = '\n    <position name="joint{0}" joint="joint{0}" kp="50" ctrlrange="-1 1"/>'
_MODEL = """<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <worldbody>{legs}
  </worldbody>
  <actuator>{servos}
  </actuator>
</mujoco>
"""


class GeneratedTask(NamedTuple):
    """Two-joint legs on a fixed base. It observes 2 · joints · readings · (history + 1) values."""

    name: str
    joints: int
    constraints: int
    readings: int
    history: int

    def write_files(self, directory: Path) -> Path:
        """Write the model and the task file with the same stem, and return the task's path."""
        task, model = directory / f"{self.name}.yaml", directory / f"{self.name}.xml"
        legs = [_LEG.format(y=hip / 10, hip=hip, knee=hip + 1) for hip in range(0, self.joints, 2)]
        servos = map(_SERVO.format, range(self.joints))
        model.write_text(_MODEL.format(legs="".join(legs), servos="".join(servos)))
        task.write_text(json.dumps(self._build_document(model.name), indent=2))
        return task

    def _build_document(self, model: str) -> dict[str, Any]:
        observations: dict[str, Any] = {
            f"{quantity}{reading}": {"term": f"joint_{quantity}"}
            for reading in range(self.readings)
            for quantity in ("position", "velocity")
        }
        if self.history:
            observations["history"] = {"term": "history", "steps": self.history}
        costs = [
            {"term": "overspeed", "joint": f"joint{index % self.joints}", "threshold": 1}
            for index in range(self.constraints)
        ]
        return {
            "version": 1,
            "model": model,
            "period": 0.02,
            "episode_steps": 50,
            "reset": {"pose": {"term": "position_noise", "scale": 0.1}},
            "observations": observations,
            "rewards": {"effort": {"term": "effort", "weight": -1}},
            # No episode can violate these, so an untrained policy can be exported.
            "constraints": {
                f"speed{index}": {"limit": 100, "cost": cost} for index, cost in enumerate(costs)
            },
            "safety": {"fallback": {"kind": "hold", "channel": "position0"}, "max_silence": 30},
        }


SMALL = GeneratedTask("small", joints=2, constraints=1, readings=1, history=14)
LARGE = GeneratedTask("large", joints=30, constraints=10, readings=10, history=0)
WIDE = SMALL._replace(name="wide", readings=3, history=49)
CONSTRAINED = SMALL._replace(name="constrained", constraints=10)
