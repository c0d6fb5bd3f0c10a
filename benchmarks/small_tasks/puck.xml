<mujoco model="puck">
  <option timestep="0.025" integrator="implicitfast"/>
  <worldbody>
    <body name="puck">
      <joint name="x" type="slide" axis="1 0 0" range="-1.5 1.5" damping="1"/>
      <joint name="y" type="slide" axis="0 1 0" range="-1.5 1.5" damping="1"/>
      <geom type="cylinder" size="0.05 0.02" mass="1"/>
    </body>
  </worldbody>
  <actuator>
    <motor name="x" joint="x" ctrlrange="-4 4"/>
    <motor name="y" joint="y" ctrlrange="-4 4"/>
  </actuator>
</mujoco>
