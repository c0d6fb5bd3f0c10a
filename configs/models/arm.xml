<!-- A four-joint tabletop arm with 0.75 m of reach. The task file adds its servos. -->
<mujoco model="arm">
  <compiler angle="radian"/>
  <option timestep="0.01" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" damping="1" armature="0.05"/>
    <geom type="capsule" size="0.04" rgba="0.9 0.55 0.15 1" conaffinity="0"/>
  </default>
  <worldbody>
    <geom name="table" type="plane" size="1 1 0.1" rgba="0.8 0.8 0.8 1" conaffinity="1"/>
    <geom name="base" type="cylinder" size="0.08 0.05" pos="0 0 0.05" rgba="0.2 0.2 0.25 1"/>
    <body name="turret" pos="0 0 0.15">
      <joint name="yaw" axis="0 0 1" range="-2.6 2.6"/>
      <geom fromto="0 0 -0.03 0 0 0.1" size="0.055" mass="2"/>
      <body name="upper_arm" pos="0 0 0.1">
        <joint name="shoulder" range="-1.2 1.6"/>
        <geom fromto="0 0 0 0 0 0.32" mass="2"/>
        <body name="forearm" pos="0 0 0.32">
          <joint name="elbow" range="0 2.6"/>
          <geom fromto="0 0 0 0 0 0.28" size="0.033" mass="1.2"/>
          <body name="hand" pos="0 0 0.28">
            <joint name="wrist" range="-1.8 1.8"/>
            <geom fromto="0 0 0 0 0 0.13" size="0.02" mass="0.6" rgba="0.2 0.2 0.25 1"/>
            <site name="tool" pos="0 0 0.15" size="0.012" rgba="0.1 0.4 0.9 1"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
</mujoco>
