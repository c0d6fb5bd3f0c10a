# Flat out earns 80 at a cost of 40. Within the limit, the best is 44: 1 m/s, and four sprints.
version: 1
model: slider.xml
period: 0.05
episode_steps: 40
reset:
  motion: {term: velocity_noise, scale: 0.5}
observations:
  velocity: {term: joint_velocity}
rewards:
  forward: {term: forward_speed, joint: rail}
constraints:
  speed:
    limit: 4
    cost: {term: overspeed, joint: rail, threshold: 1.0}
safety:
  fallback: {kind: zero}
  max_silence: 30
training:
  algo: pdo-td3
  settings: {hidden: [32, 32], gamma: 0.8, return_steps: 1, robots: 16, round_steps: 20,
             round_updates: 60, batch_size: 128, average_rate: 0.05, target_rate: 0.05,
             adjust_after: 6, adjust_updates: 20, pdo-td3: {rounds_per_trial: 1}}
