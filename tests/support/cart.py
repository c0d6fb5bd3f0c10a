"""A cart with a servo-driven mast, whose randomized task accepts fast physics."""

import yaml

MJCF = """
<mujoco>
  <compiler angle="radian"/>
  <option timestep="0.002" cone="elliptic" impratio="10"/>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1"/>
    <body name="cart" pos="0 0 0.05">
      <freejoint name="root"/><geom type="box" size="0.3 0.3 0.05" mass="5" condim="4"/>
      <body pos="0 0 0.1">
        <joint name="pan" armature="0.05" range="-1 1"/><geom size="0.02"/>
        <body name="mast">
          <joint name="tilt" axis="0 1 0" armature="0.05" range="-{max_tilt} {max_tilt}"/>
          <geom type="capsule" fromto="0 0 0.05 0 0 0.25" size="0.02" mass="0.5"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position name="pan" joint="pan" kp="{kp}" kv="{kv}" ctrlrange="-0.5 0.5"/>
    <position name="tilt" joint="tilt" kp="{kp}" kv="{kv}" ctrlrange="-0.5 0.5"/>
  </actuator>
</mujoco>"""
TASK = {
    "model": "cart.xml",
    "period": 0.02,
    "episode_steps": 10,
    "observations": {"position": {"term": "joint_position", "joints": ["pan", "tilt"]}},
    "rewards": {"posture": {"term": "posture", "weight": -1}},
    "constraints": {"torque": {"limit": 100, "cost": {"term": "joint_torque"}}},
    "randomise": {"mass": [0.8, 1.2], "gains": [0.7, 1.3], "action_delay": [0, 1]},
    "safety": {"fallback": {"kind": "hold", "channel": "position"}},
}


def write_cart_task(directory, kp=10, kv=0.5, max_tilt=1.0, **sections):
    """Return the task file's path. The mast touches the cart beyond a tilt of about 1.7 rad."""
    (directory / "cart.xml").write_text(MJCF.format(kp=kp, kv=kv, max_tilt=max_tilt))
    (directory / "cart.yaml").write_text(yaml.safe_dump(TASK | sections))
    return directory / "cart.yaml"
