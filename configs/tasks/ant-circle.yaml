version: 1
description: Run round a circle of 10 m, within 3 m of the y axis (after the CPO paper)
model: gymnasium:ant.xml
period: 0.05
episode_steps: 500

reset:
  pose: {term: position_noise, scale: 0.1}
  motion: {term: velocity_noise, scale: 0.1, distribution: normal}

observations:
  position: {term: joint_position}
  velocity: {term: joint_velocity}

rewards:
  circling: {term: circling, body: torso, radius: 10, by_distance: true}

constraints:
  walls:
    limit: 10
    cost: {term: off_corridor, body: torso, axis: x, half_width: 3}

terminations:
  fallen: {term: joint_outside, joint: root.z, low: 0.2, high: 1}

safety:
  fallback: {kind: zero}
