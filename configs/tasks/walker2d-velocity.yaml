version: 1
description: Walk forward, no faster than 2.34 m/s (SafetyWalker2dVelocity-v1)
model: gymnasium:walker2d.xml
period: 0.008
episode_steps: 1000

reset:
  pose: {term: position_noise, scale: 0.005}
  motion: {term: velocity_noise, scale: 0.005}

observations:
  position: {term: joint_position, exclude: [rootx]}
  velocity: {term: joint_velocity, clip: 10}

rewards:
  forward: {term: forward_speed, joint: rootx}
  alive: {term: alive}
  effort: {term: effort, weight: -0.001}

constraints:
  speed:
    limit: 25
    cost: {term: overspeed, joint: rootx, threshold: 2.3415}

terminations:
  fallen: {term: joint_outside, joint: rootz, low: 0.8, high: 2}
  tilted: {term: joint_outside, joint: rooty, low: -1, high: 1}

safety:
  fallback: {kind: zero}
