"""A small two-legged robot, and its mirror map written by hand.

Names give no hint of the sides, and the right leg's roll and knee axes are reversed, so that the
signs differ from those of a conventional model.
"""

import numpy as np
import yaml

MODEL = """
<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast"/>
  <default><joint damping="0.2" armature="0.01"/><geom contype="1" conaffinity="0"/></default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1"/>
    <body name="base" pos="0 0 0.3">
      <freejoint name="root"/>
      <geom type="box" size="0.15 0.1 0.04" mass="2"/>
      <body pos="0 0.1 0">
        <joint name="a" axis="1 0 0" range="-0.3 0.6"/>
        <geom type="capsule" fromto="0 0 0 0 0 -0.14" size="0.02" mass="0.3"/>
        <body name="one" pos="0 0 -0.14">
          <joint name="b" axis="0 1 0" range="-0.4 1"/>
          <geom type="capsule" fromto="0 0 0 0 0 -0.14" size="0.02" mass="0.2"/>
          <site name="one" pos="0 0 -0.14" size="0.05"/>
        </body>
      </body>
      <body pos="-0.15 0 0">
        <joint name="c" axis="0 0 1" range="-0.5 0.5"/>
        <geom type="capsule" fromto="0 0 0 -0.1 0 0" size="0.02" mass="0.1"/>
      </body>
      <body pos="0 -0.1 0">
        <joint name="d" axis="-1 0 0" range="-0.3 0.6"/>
        <geom type="capsule" fromto="0 0 0 0 0 -0.14" size="0.02" mass="0.3"/>
        <body name="two" pos="0 0 -0.14">
          <joint name="e" axis="0 -1 0" range="-1 0.4"/>
          <geom type="capsule" fromto="0 0 0 0 0 -0.14" size="0.02" mass="0.20"/>
          <site name="two" pos="0 0 -0.14" size="0.05"/>
        </body>
      </body>
    </body>
  </worldbody>
  <sensor><touch name="one" site="one"/><touch name="two" site="two"/></sensor>
</mujoco>
"""
JOINTS = list("abcde")
TASK = {
    "name": "mirrored",
    "model": "robot.xml",
    "period": 0.02,
    "episode_steps": 20,
    "symmetry": True,
    "home": {"b": 0.2, "e": -0.2},
    "actions": {
        "legs": {"term": "position", "joints": JOINTS, "kp": 10, "kd": 0.3, "max_torque": 5}
    },
    "goals": {"command": {"low": [-0.5, -0.3, -1], "high": [1, 0.3, 1]}},
    "reset": {"pose": {"term": "joint_noise", "scale": 0.1}},
    "observations": {
        "joints": {"term": "joint_position", "joints": JOINTS},
        "gravity": {"term": "gravity", "body": "base"},
        "gyro": {"term": "base_spin", "body": "base"},
        "command": {"term": "goal", "name": "command"},
        "touch_one": {"term": "sensor", "name": "one"},
        "touch_two": {"term": "sensor", "name": "two"},
        "previous_action": {"term": "previous_action"},
        "history": {"term": "history", "steps": 2, "channels": ["gyro"]},
        "velocity": {"term": "base_velocity", "body": "base", "privileged": True},
    },
    "rewards": {
        "track_velocity": {"term": "track_velocity", "body": "base", "goal": "command", "width": 2},
        "upright": {"term": "upright", "body": "base"},
    },
    "constraints": {
        "impact": {
            "limit": 5,
            "cost": {"term": "contact_force", "parts": ["one", "two"], "threshold": 20},
        }
    },
    "randomise": {"mass": [0.8, 1.2], "noise": {"gyro": 0.1}},
    "safety": {"fallback": {"kind": "hold", "channel": "joints"}},
}


def write_task(directory, replacements=None):
    """Write the task to `directory`, with text `replacements` in its model. Return its path."""
    model = MODEL
    for old, new in (replacements or {}).items():
        assert old in model
        model = model.replace(old, new)
    (directory / "robot.xml").write_text(model)
    (directory / "task.yaml").write_text(yaml.safe_dump(TASK, sort_keys=False))
    return directory / "task.yaml"


def mirror_joints(values):
    a, b, c, d, e = values.T
    return np.column_stack([d, -e, -c, a, -b])


def mirror_observations(values):
    """Mirror the policy's inputs, and the privileged velocity if `values` includes it."""
    joints, gravity, gyro, command, touch, action, history, velocity = np.split(
        values, [5, 8, 11, 14, 16, 21, 27], axis=1
    )
    parts = [
        mirror_joints(joints),
        gravity * [1, -1, 1],
        gyro * [-1, 1, -1],
        command * [1, -1, -1],
        touch[:, ::-1],
        mirror_joints(action),
        history * [-1, 1, -1, -1, 1, -1],
        velocity * [1, -1, 1][: velocity.shape[1]],
    ]
    return np.hstack(parts).astype(values.dtype)
