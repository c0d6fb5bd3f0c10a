import mujoco
import numpy as np

from safe_agent_sim.model.mirror import find_model_mirror
from safe_agent_sim.model.task import load_task
from support.mirrored_robot import write_task

APPENDAGES = """
<body name="p" pos="0.1 0.05 0.1">
  <joint type="ball"/><geom pos="0.1 0.02 0" size="0.02"/>
  <body name="q" pos="0.1 0 0"><joint type="slide" axis="0 1 1"/><geom size="0.02"/></body>
</body>
<body name="r" pos="0.1 -0.05 0.1" euler="0 0 1.57079632679">
  <joint type="ball"/><geom pos="-0.02 -0.1 0" size="0.02"/>
  <body name="s" pos="0 -0.1 0"><joint type="slide" axis="1 0 -1"/><geom size="0.02"/></body>
</body>
"""


def test_mirrored_state_reflects_the_positions_and_velocities_of_all_joint_types(tmp_path):
    joint = '<freejoint name="root"/>'
    robot = load_task(write_task(tmp_path, {joint: joint + APPENDAGES})).robot
    model, mirror, data = robot.model, find_model_mirror(robot).state, mujoco.MjData(robot.model)
    qpos, qvel = mirror.sample_states(robot.home[None], np.random.default_rng(0))

    def compute_centers(qpos, qvel, names):
        data.qpos, data.qvel = qpos[0], qvel[0]
        mujoco.mj_forward(model, data)
        mujoco.mj_subtreeVel(model, data)
        return np.array([[body.xipos, body.subtree_linvel] for body in map(data.body, names)])

    expected = compute_centers(qpos, qvel, ["base", "one", "p", "q"]) * [1, -1, 1]
    mirrored_state = mirror.mirror_positions(qpos), mirror.mirror_velocities(qvel)
    actual = compute_centers(*mirrored_state, ["base", "two", "r", "s"])
    np.testing.assert_allclose(actual, expected, atol=1e-8)
