<!-- Its speed follows the command within a substep or two: 2 m/s at full command. -->
<mujoco>
  <option timestep="0.025" integrator="implicitfast" gravity="0 0 0"/>
  <worldbody>
    <body name="cart">
      <joint name="rail" type="slide" axis="1 0 0" damping="100"/>
      <geom size="0.1" mass="0.01"/>
    </body>
  </worldbody>
  <actuator>
    <motor name="push" joint="rail" gear="200" ctrlrange="-1 1"/>
  </actuator>
</mujoco>
