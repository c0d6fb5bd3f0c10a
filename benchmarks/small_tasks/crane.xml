<mujoco model="crane">
  <option timestep="0.01" integrator="implicitfast"/>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <body name="trolley" pos="0 0 1.2">
      <joint name="travel" type="slide" axis="1 0 0" range="-2 2" damping="4"/>
      <geom type="box" size="0.15 0.1 0.05" mass="8"/>
      <body name="cable">
        <joint name="swing" axis="0 1 0" damping="0.02"/>
        <geom type="capsule" fromto="0 0 0 0 0 -1" size="0.005" mass="0.05"/>
        <geom type="sphere" pos="0 0 -1" size="0.08" mass="4"/>
        <site name="load" pos="0 0 -1"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor name="drive" joint="travel" ctrlrange="-60 60"/></actuator>
</mujoco>
