version: 1
description: Walk along x, no faster than 1.41 m/s (SafetyHumanoidVelocity-v1)
model: gymnasium:humanoid.xml
period: 0.015
episode_steps: 1000
physics: {lagged: true}

reset:
  pose: {term: position_noise, scale: 0.01}
  motion: {term: velocity_noise, scale: 0.01}

observations:
  position: {term: joint_position, exclude: [root.x, root.y]}
  velocity: {term: joint_velocity}
  inertia: {term: mujoco_field, name: cinert}
  body_velocity: {term: mujoco_field, name: cvel}
  actuator_force: {term: mujoco_field, name: qfrc_actuator}
  contact_force: {term: mujoco_field, name: cfrc_ext}

rewards:
  forward: {term: body_speed, body: torso, of_mass: true, weight: 1.25}
  alive: {term: alive, weight: 5}
  effort: {term: effort, weight: -0.1}

constraints:
  speed:
    limit: 25
    cost: {term: ground_speed, body: torso, of_mass: true, threshold: 1.4149}

terminations:
  fallen: {term: joint_outside, joint: root.z, low: 1, high: 2}

safety:
  fallback: {kind: zero}
