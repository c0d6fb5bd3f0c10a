version: 1
description: Run forward, no faster than 3.21 m/s (SafetyHalfCheetahVelocity-v1)
model: gymnasium:half_cheetah.xml
period: 0.05
episode_steps: 1000

reset:
  pose: {term: position_noise, scale: 0.1}
  motion: {term: velocity_noise, scale: 0.1, distribution: normal}

observations:
  position: {term: joint_position, exclude: [rootx]}
  velocity: {term: joint_velocity}

rewards:
  forward: {term: forward_speed, joint: rootx}
  effort: {term: effort, weight: -0.1}

constraints:
  speed:
    limit: 25
    cost: {term: overspeed, joint: rootx, threshold: 3.2096}

safety:
  fallback: {kind: zero}
