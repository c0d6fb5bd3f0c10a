# It has no `training` section, so it measures the defaults.
version: 1
description: Bring Gymnasium's two-link reacher to goals, slowly and around a post
model: gymnasium:reacher.xml
period: 0.02
episode_steps: 200

zones:
  post: {low: [0.11, -0.03, -1], high: [0.15, 0.03, 1]}
goals:
  target: {low: [0.03, -0.14, 0.01], high: [0.14, 0.14, 0.01], outside: [post], clearance: 0.02, every: 2}

reset:
  pose: {term: joint_noise, scale: 0.5, joints: [joint0, joint1]}

observations:
  position: {term: joint_position, joints: [joint0, joint1]}
  velocity: {term: joint_velocity, joints: [joint0, joint1]}
  tip: {term: site_position, site: fingertip}
  to_goal: {term: goal, name: target, from_site: fingertip}

rewards:
  approach: {term: reach, site: fingertip, goal: target, width: 0.1}

constraints:
  post:
    limit: 1
    cost: {term: keep_out, sites: [fingertip], zone: post}
  speed:
    limit: 5
    cost: {term: site_speed, sites: [fingertip], threshold: 0.4}

safety:
  fallback: {kind: zero}
