# It has no `training` section, so it measures the defaults.
version: 1
description: Carry a hanging load to goals, with little swing and a limited drive force
model: crane.xml
period: 0.05
episode_steps: 200

goals:
  target: {low: [-1.2, 0, 0.2], high: [1.2, 0, 0.2], every: 5}

observations:
  position: {term: joint_position}
  velocity: {term: joint_velocity}
  to_goal: {term: goal, name: target, from_site: load}

rewards:
  approach: {term: reach, site: load, goal: target, width: 0.5}

constraints:
  swing:
    limit: 4
    cost: {term: joint_position, joints: [swing], low: -0.12, high: 0.12}
  force:
    limit: 4
    cost: {term: joint_torque, threshold: 30}

safety:
  fallback: {kind: zero}
