<!-- A floating body with a joint of every kind, off-centre masses, and a wall to run into. -->
<mujoco>
  <option timestep="0.005" integrator="implicitfast"/>
  <default>
    <joint damping="0.3" armature="0.02"/>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 0.1"/>
    <geom name="wall" type="box" size="0.1 2 1" pos="0.6 0 1"/>
    <body name="trunk" pos="0 0 0.2">
      <freejoint name="root"/>
      <geom name="shell" type="box" size="0.15 0.1 0.04" pos="0.02 0.01 0" mass="3"/>
      <site name="imu" pos="0.05 0 0.06" euler="0 10 30"/>
      <body name="thigh" pos="0.15 0 0">
        <joint name="hip" axis="0 1 0" range="-50 60"/>
        <geom type="capsule" fromto="0 0 0 0.1 0 -0.08" size="0.02" mass="0.5"/>
        <body name="shin" pos="0.1 0 -0.08">
          <joint name="ram" type="slide" axis="0 0 1" range="-0.05 0.05" damping="5"/>
          <geom name="foot" size="0.03" pos="0 0 -0.05" mass="0.3"/>
          <site name="toe" pos="0.02 0 -0.07"/>
        </body>
      </body>
      <body name="tail" pos="-0.15 0 0">
        <joint name="tail" type="ball"/>
        <geom type="capsule" fromto="0 0 0 -0.15 0 0" size="0.02" mass="0.2"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor name="ram" joint="ram" gear="40" ctrlrange="-1 1"/>
    <position name="hip" joint="hip" kp="12" kv="0.4" ctrlrange="-1 1" forcerange="-9 9"/>
  </actuator>
  <sensor>
    <gyro name="gyro" site="imu"/>
    <accelerometer name="accelerometer" site="imu"/>
  </sensor>
</mujoco>
