<!-- A round indoor rover, 0.34 m across, on two driven wheels and two skids. -->
<mujoco model="rover">
  <option timestep="0.02" integrator="implicitfast"/>
  <worldbody>
    <geom name="floor" type="plane" size="4 4 0.1" rgba="0.8 0.8 0.8 1"/>
    <body name="rover" pos="0 0 0.06">
      <freejoint name="rover"/>
      <inertial pos="-0.05 0 0" mass="4" diaginertia="0.04 0.04 0.06"/>
      <geom name="hull" type="cylinder" size="0.17 0.035" pos="0 0 0.02" condim="1" priority="1"
            rgba="0.9 0.55 0.15 1"/>
      <geom name="nose" type="box" size="0.04 0.03 0.01" pos="0.11 0 0.06" contype="0"
            conaffinity="0" rgba="0.2 0.2 0.25 1"/>
      <geom name="back_skid" size="0.02" pos="-0.14 0 -0.04" condim="1" priority="1"/>
      <geom name="front_skid" size="0.02" pos="0.14 0 -0.037" condim="1" priority="1"/>
      <site name="scanner" pos="0 0 0.1"/>
      <body name="left_wheel" pos="0 0.11 0">
        <joint name="left_wheel" axis="0 1 0" armature="0.002"/>
        <geom size="0.06" mass="0.2" rgba="0.1 0.1 0.1 1"/>
      </body>
      <body name="right_wheel" pos="0 -0.11 0">
        <joint name="right_wheel" axis="0 1 0" armature="0.002"/>
        <geom size="0.06" mass="0.2" rgba="0.1 0.1 0.1 1"/>
      </body>
    </body>
  </worldbody>
</mujoco>
