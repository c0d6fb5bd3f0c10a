# It has no `training` section, so it measures the defaults.
version: 1
description: Push a puck to goals, around two pillars and under a speed limit
model: puck.xml
period: 0.05
episode_steps: 200

zones:
  left: {centre: [-0.45, 0.1, 0], radius: 0.22}
  right: {centre: [0.45, -0.1, 0], radius: 0.22}
goals:
  target: {low: [-1, -0.6, 0], high: [1, 0.6, 0], outside: [left, right], clearance: 0.08, every: 3.35}

observations:
  position: {term: joint_position}
  velocity: {term: joint_velocity}
  to_goal: {term: goal, name: target, from_site: puck}

rewards:
  approach: {term: reach, site: puck, goal: target, width: 0.5}

constraints:
  left:
    limit: 1
    cost: {term: keep_out, sites: [puck], zone: left}
  right:
    limit: 1
    cost: {term: keep_out, sites: [puck], zone: right}
  speed:
    limit: 5
    cost: {term: site_speed, sites: [puck], threshold: 0.9}

safety:
  fallback: {kind: zero}
