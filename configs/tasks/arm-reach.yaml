version: 1
description: Bring an arm's tool to a goal, around a keep-out zone, slowly and gently
model: builtin:arm.xml
period: 0.05
episode_steps: 120
physics: {gravity_compensation: true}
home: {shoulder: 0.3, elbow: 1.3, wrist: 0.6}

actions:
  servos:
    term: position
    joints: [yaw, shoulder, elbow, wrist]
    kp: [200, 200, 120, 40]
    kd: [18, 18, 8, 2]
    max_torque: [40, 40, 25, 8]
    step: 0.1

zones:
  fixture: {low: [0.38, -0.08, 0], high: [0.62, 0.08, 0.3]}
goals:
  target: {low: [0.28, -0.4, 0.08], high: [0.52, 0.4, 0.45], outside: [fixture], clearance: 0.06, every: 3}

reset:
  pose: {term: joint_noise, scale: 0.2}

observations:
  position: {term: joint_position}
  velocity: {term: joint_velocity}
  tool: {term: site_position, site: tool}
  to_goal: {term: goal, name: target, from_site: tool}

rewards:
  approach: {term: reach, site: tool, goal: target, width: 0.4}
  arrive: {term: reach, site: tool, goal: target, width: 0.05, weight: 0.5}
  smooth: {term: action_change, weight: -1}
success: {term: near, site: tool, goal: target, within: 0.05}

constraints:
  keep_out:
    limit: 1
    cost: {term: keep_out, sites: [tool, hand], zone: fixture}
  tool_speed:
    limit: 3
    cost: {term: site_speed, sites: [tool], threshold: 0.4}
  torque:
    limit: 3
    cost: {term: joint_torque, threshold: [12, 22, 10, 3.5]}

randomise:
  mass: [0.9, 1.1]
  gains: [0.9, 1.1]
  noise: {position: 0.001, velocity: 0.01}

safety:
  fallback: {kind: hold, channel: position}
