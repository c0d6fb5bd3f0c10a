version: 1
description: Run along x, no faster than 2.62 m/s (SafetyAntVelocity-v1)
model: gymnasium:ant.xml
period: 0.05
episode_steps: 1000
physics: {lagged: true}

reset:
  pose: {term: position_noise, scale: 0.1}
  motion: {term: velocity_noise, scale: 0.1, distribution: normal}

observations:
  position: {term: joint_position, exclude: [root.x, root.y]}
  velocity: {term: joint_velocity}

rewards:
  forward: {term: body_speed, body: torso}
  alive: {term: alive}
  effort: {term: effort, weight: -0.5}

constraints:
  speed:
    limit: 25
    cost: {term: ground_speed, body: torso, threshold: 2.6222}

terminations:
  fallen: {term: joint_outside, joint: root.z, low: 0.2, high: 1}

safety:
  fallback: {kind: zero}
