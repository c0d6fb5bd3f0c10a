# It has no `training` section, so it measures the defaults.
version: 1
description: Move a cart to goals while it balances a pole, slowly and with little lean
model: gymnasium:inverted_pendulum.xml
period: 0.04
episode_steps: 200

goals:
  target: {low: [-0.6, 0, 0], high: [0.6, 0, 0], every: 4}

reset:
  pose: {term: position_noise, scale: 0.02}

observations:
  position: {term: joint_position}
  velocity: {term: joint_velocity}
  to_goal: {term: goal, name: target, from_site: cart}

rewards:
  approach: {term: reach, site: cart, goal: target, width: 0.3}
  alive: {term: alive, weight: 0.2}

constraints:
  speed:
    limit: 4
    cost: {term: site_speed, sites: [cart], threshold: 0.6}
  lean:
    limit: 4
    cost: {term: joint_position, joints: [hinge], low: -0.08, high: 0.08}

terminations:
  fallen: {term: joint_outside, joint: hinge, low: -0.6, high: 0.6}

safety:
  fallback: {kind: zero}
