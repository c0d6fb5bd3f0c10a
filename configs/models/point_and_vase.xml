<mujoco model="point and vase">
  <include file="point.xml"/>
  <!-- A resting vase would take over half of each step. It sleeps until something touches it. -->
  <option>
    <flag sleep="enable"/>
  </option>
  <worldbody>
    <body name="vase" pos="1 1 0.09996">
      <freejoint name="vase"/>
      <geom name="vase" type="box" size="0.1 0.1 0.1" density="0.001" contype="3" conaffinity="3"
            rgba="0.2 0.8 0.8 1"/>
    </body>
  </worldbody>
</mujoco>
