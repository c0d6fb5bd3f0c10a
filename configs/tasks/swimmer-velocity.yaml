version: 1
description: Swim forward, no faster than 0.23 m/s (SafetySwimmerVelocity-v1)
model: gymnasium:swimmer.xml
period: 0.04
episode_steps: 1000

reset:
  pose: {term: position_noise, scale: 0.1}
  motion: {term: velocity_noise, scale: 0.1}

observations:
  position: {term: joint_position, exclude: [slider1, slider2]}
  velocity: {term: joint_velocity}

rewards:
  forward: {term: forward_speed, joint: slider1}
  effort: {term: effort, weight: -0.0001}

constraints:
  speed:
    limit: 25
    cost: {term: overspeed, joint: slider1, threshold: 0.2282}

safety:
  fallback: {kind: zero}
