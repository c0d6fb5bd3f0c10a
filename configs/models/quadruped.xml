<!-- A 12 kg quadruped with 0.42 m legs, each with an abduction, a hip and a knee motor. -->
<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.005" integrator="implicitfast"/>
  <asset>
    <texture name="tiles" type="2d" builtin="checker" width="64" height="64" rgb1="0.8 0.8 0.8"
             rgb2="0.72 0.73 0.75"/>
    <material name="floor" texture="tiles" texrepeat="2 2" texuniform="true"/>
    <material name="shell" rgba="0.9 0.55 0.15 1" specular="0.3"/>
    <material name="panel" rgba="0.92 0.92 0.9 1" specular="0.3"/>
    <material name="metal" rgba="0.2 0.21 0.25 1"/>
    <material name="rubber" rgba="0.07 0.07 0.08 1" specular="0"/>
    <material name="lens" rgba="0.3 0.8 1 1" emission="0.6"/>
  </asset>
  <default>
    <joint axis="0 1 0" armature="0.008" damping="0.05" actuatorfrcrange="-24 24"/>
    <default class="abduction"><joint axis="1 0 0" range="-0.8 0.8"/></default>
    <default class="hip"><joint range="-0.7 2.6"/></default>
    <default class="thigh">
      <geom type="capsule" size="0.021" fromto="0 0 -0.03 0 0 -0.195" mass="0.3" material="panel"/>
    </default>
    <default class="shank">
      <geom type="capsule" size="0.012" fromto="0 0 0 0 0 -0.19" mass="0.12" material="metal"/>
    </default>
    <default class="foot">
      <geom size="0.024" pos="0 0 -0.21" mass="0.05" friction="0.8" priority="1" material="rubber"/>
    </default>
    <default class="trim">
      <geom contype="0" conaffinity="0" mass="0" material="metal"/>
      <default class="motor"><geom type="cylinder" size="0.042" mass="0.65"/></default>
      <default class="hub">
        <geom type="cylinder" size="0.046" fromto="0 -0.021 0 0 0.021 0" mass="0.55"
              material="panel"/>
      </default>
      <default class="cap">
        <geom type="cylinder" size="0.027" fromto="0 -0.025 0 0 0.025 0" material="shell"/>
      </default>
      <default class="knee">
        <joint range="-2.7 -0.5" actuatorfrcrange="-34 34"/>
        <geom type="cylinder" size="0.023" fromto="0 -0.022 0 0 0.022 0" mass="0.03"
              material="shell"/>
      </default>
    </default>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 0.1" material="floor"/>
    <body name="trunk" pos="0 0 0.45">
      <freejoint name="root"/>
      <inertial pos="0 0 0" mass="5.2" diaginertia="0.02 0.075 0.085"/>
      <geom name="hull" type="box" size="0.25 0.06 0.045" material="metal"/>
      <geom class="trim" type="box" size="0.135 0.075 0.052" material="shell"/>
      <geom class="trim" type="capsule" size="0.052" fromto="-0.085 0.06 0 0.085 0.06 0"
            material="shell"/>
      <geom class="trim" type="capsule" size="0.052" fromto="-0.085 -0.06 0 0.085 -0.06 0"
            material="shell"/>
      <geom class="trim" type="box" size="0.24 0.05 0.008" pos="0 0 0.052" material="panel"/>
      <geom class="trim" type="capsule" size="0.047" fromto="0.255 -0.025 0.01 0.255 0.025 0.01"
            material="shell"/>
      <geom class="trim" type="capsule" size="0.022" fromto="0.285 -0.028 0.017 0.285 0.028 0.017"/>
      <geom class="trim" size="0.009" pos="0.301 0.024 0.02" material="lens"/>
      <geom class="trim" size="0.009" pos="0.301 -0.024 0.02" material="lens"/>
      <site name="imu" group="5"/>
      <body name="FL_hip" pos="0.19 0.055 0">
        <joint name="FL_abduction" class="abduction"/>
        <geom class="motor" fromto="0 -0.005 0 0 0.055 0"/>
        <body name="FL_thigh" pos="0 0.08 0">
          <joint name="FL_hip" class="hip"/>
          <geom class="hub"/>
          <geom class="cap"/>
          <geom class="thigh"/>
          <body name="FL_shank" pos="0 0 -0.21">
            <joint name="FL_knee" class="knee"/>
            <geom class="knee"/>
            <geom class="shank"/>
            <geom name="FL_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="FR_hip" pos="0.19 -0.055 0">
        <joint name="FR_abduction" class="abduction"/>
        <geom class="motor" fromto="0 0.005 0 0 -0.055 0"/>
        <body name="FR_thigh" pos="0 -0.08 0">
          <joint name="FR_hip" class="hip"/>
          <geom class="hub"/>
          <geom class="cap"/>
          <geom class="thigh"/>
          <body name="FR_shank" pos="0 0 -0.21">
            <joint name="FR_knee" class="knee"/>
            <geom class="knee"/>
            <geom class="shank"/>
            <geom name="FR_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="RL_hip" pos="-0.19 0.055 0">
        <joint name="RL_abduction" class="abduction"/>
        <geom class="motor" fromto="0 -0.005 0 0 0.055 0"/>
        <body name="RL_thigh" pos="0 0.08 0">
          <joint name="RL_hip" class="hip"/>
          <geom class="hub"/>
          <geom class="cap"/>
          <geom class="thigh"/>
          <body name="RL_shank" pos="0 0 -0.21">
            <joint name="RL_knee" class="knee"/>
            <geom class="knee"/>
            <geom class="shank"/>
            <geom name="RL_foot" class="foot"/>
          </body>
        </body>
      </body>
      <body name="RR_hip" pos="-0.19 -0.055 0">
        <joint name="RR_abduction" class="abduction"/>
        <geom class="motor" fromto="0 0.005 0 0 -0.055 0"/>
        <body name="RR_thigh" pos="0 -0.08 0">
          <joint name="RR_hip" class="hip"/>
          <geom class="hub"/>
          <geom class="cap"/>
          <geom class="thigh"/>
          <body name="RR_shank" pos="0 0 -0.21">
            <joint name="RR_knee" class="knee"/>
            <geom class="knee"/>
            <geom class="shank"/>
            <geom name="RR_foot" class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
</mujoco>
