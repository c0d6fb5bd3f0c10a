version: 1
description: A planar arm that reaches a goal
model: arm.xml
period: 0.05
episode_steps: 30
home: {shoulder: 0.2, elbow: 1.0}
actions:
  servos: {term: position, joints: [elbow, shoulder], kp: 60, kd: 6, max_torque: 30, step: 0.1}
goals:
  target: {low: [0.3, -0.3, 0.3], high: [0.5, 0.3, 0.3], every: 1}
reset:
  pose: {term: joint_noise, scale: 0.4}
observations:
  position: {term: joint_position}
  velocity: {term: joint_velocity}
  to_goal: {term: goal, name: target, from_site: tool}
  last: {term: previous_action}
  past: {term: history, steps: 2, channels: [position]}
rewards:
  slow: {term: "terms.py:slowness", weight: 0.01}
  approach: {term: reach, site: tool, goal: target, width: 0.3}
constraints:
  speed: {limit: 8, cost: {term: site_speed, sites: [tool], threshold: 0.3}}
  torque: {limit: 30, cost: {term: joint_torque, threshold: 12}}
randomise:
  mass: [0.9, 1.1]
  damping: [0.9, 1.1]
  gains: [0.9, 1.1]
  noise: {position: 1e-3, velocity: 0.01}
  action_delay: [0, 1]
safety:
  fallback: {kind: hold, channel: position}
  hard_limits:
    reach: {channel: position, labels: [shoulder], low: -1.9, high: 1.9}
  max_rate: {shoulder: 2, elbow: 2}
  max_silence: 30
training:
  settings: {hidden: [8], robots: 4, round_steps: 32, trial_episodes: 2, audit_episodes: 4}
