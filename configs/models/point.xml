<!-- A puck that thrusts along its nose and turns on the spot. Both actuators saturate at 0.05. -->
<mujoco model="point">
  <option timestep="0.002"/>
  <default>
    <geom condim="6" density="1"/>
  </default>
  <worldbody>
    <light pos="0 0 4" directional="true"/>
    <!-- The joints keep the robot level, so it need not be tested against the floor. -->
    <geom name="floor" type="plane" size="3.5 3.5 0.1" contype="2" conaffinity="2"/>
    <body name="robot" pos="0 0 0.1">
      <joint name="x" type="slide" axis="1 0 0" damping="0.01"/>
      <joint name="y" type="slide" axis="0 1 0" damping="0.01"/>
      <joint name="heading" type="hinge" axis="0 0 1" damping="0.005"/>
      <geom name="hull" type="sphere" size="0.1" friction="1 0.01 0.01" rgba="0.8 0.2 0.2 1"/>
      <geom name="nose" type="box" size="0.05 0.05 0.05" pos="0.1 0 0" rgba="0.8 0.2 0.2 1"/>
      <site name="imu"/>
    </body>
  </worldbody>
  <actuator>
    <motor name="thrust" site="imu" gear="0.3 0 0 0 0 0" ctrlrange="-1 1" forcerange="-0.05 0.05"/>
    <velocity name="turn" joint="heading" gear="0.3" ctrlrange="-1 1" forcerange="-0.05 0.05"/>
  </actuator>
  <sensor>
    <accelerometer name="accelerometer" site="imu"/>
    <velocimeter name="velocimeter" site="imu"/>
    <gyro name="gyro" site="imu"/>
    <magnetometer name="magnetometer" site="imu"/>
  </sensor>
</mujoco>
