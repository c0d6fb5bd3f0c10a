version: 1
model: arm.xml
period: 0.02
episode_steps: 50
reset:
  pose: {term: position_noise, scale: 0.1}
observations:
  position: {term: joint_position}
  velocity: {term: joint_velocity}
rewards:
  effort: {term: effort, weight: -1}
constraints:
  shoulder:
    limit: 5
    cost: {term: overspeed, joint: shoulder, threshold: 1}
  elbow:
    limit: 10
    cost: {term: overspeed, joint: elbow, threshold: 1}
safety:
  fallback: {kind: hold, channel: position}
  hard_limits:
    reach: {channel: position, labels: [shoulder], low: -0.8, high: 0.8}
  max_rate: {elbow: 5}
  plausible: {position: [-4, 4], velocity: [-50, 50]}
  max_silence: 30
training:
  algo: pdo-td3
  settings: {hidden: [16], robots: 4, round_steps: 16, round_updates: 4, warmup_rounds: 1}
