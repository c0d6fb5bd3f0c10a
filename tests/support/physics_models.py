"""Environments built from inline MJCF, for the tests of the physics layer."""

import mujoco

from support.helpers import create_env

TASK = """
model: robot.xml
period: 0.02
episode_steps: 100
observations: {position: {term: joint_position}}
rewards: {alive: {term: alive}}
safety: {fallback: {kind: zero}}
"""


def build_mjcf(bodies, sections="", option="", flags=""):
    """The policy commands only the motor of an extra, non-colliding slider: the last joint."""
    return f"""
    <mujoco>
      <extension><plugin plugin="mujoco.pid"/></extension>
      <compiler angle="radian"/>
      <option timestep="0.002" {option}><flag {flags}/></option>
      <worldbody>
        {bodies}
        <body pos="9 9 9">
          <joint name="slider" type="slide" axis="1 0 0"/>
          <geom size="0.1" contype="0" conaffinity="0"/>
        </body>
      </worldbody>
      <actuator><motor name="slider" joint="slider" ctrlrange="-1 1"/></actuator>
      {sections}
    </mujoco>"""


def build_mjcf_env(directory, mjcf, num_envs=2, cost=None, **overrides):
    (directory / "robot.xml").write_text(mjcf)
    (directory / "task.yaml").write_text(TASK)
    overrides.setdefault("actions", {"slider": {"term": "actuators", "names": ["slider"]}})
    if cost:
        overrides["constraints"] = {"cost": {"limit": 1, "cost": cost}}
    return create_env(directory / "task.yaml", num_envs, **overrides)


def copy_to_mj_data(env, env_index):
    """Return an `MjData` of the task's model, in the state of one environment."""
    data = mujoco.MjData(env.world.task.model)
    for field in ("time", "qpos", "qvel", "act", "ctrl", "history", "qacc_warmstart"):
        setattr(data, field, env.world.physics.get_state_field(field)[env_index])
    return data
