version: 1
description: Trot at a commanded velocity, within limits on torque, speed, impact and tilt
model: builtin:quadruped.xml
period: 0.02
episode_steps: 500
symmetry: true

home:
  root.z: 0.319
  "?L_abduction": 0.08
  "?R_abduction": -0.08
  "*_hip": 0.767
  "*_knee": -1.534

actions:
  servos:
    term: position
    joints: ["[FR][LR]_*"]
    kp: 33
    kd: 1.1
    max_torque: {"*": 24, "*_knee": 34}
    around_home: 0.9

goals:
  command:
    low: [-1, -0.5, -1]
    high: [1, 0.5, 1]
    labels: [forward, left, turn]
    every: 5
    standing: 0.1
    axis_zero: 0.15

reset:
  pose: {term: joint_noise, scale: 0.02}

observations:
  position: {term: joint_position, exclude: [root]}
  velocity: {term: joint_velocity, exclude: [root]}
  gravity: {term: gravity, body: trunk}
  spin: {term: base_spin, body: trunk}
  command: {term: goal, name: command}
  previous_action: {term: previous_action}
  clock: {term: gait_clock, frequency: 2, goal: command}
  base_velocity: {term: base_velocity, body: trunk, privileged: true}
  base_height: {term: base_height, body: trunk, privileged: true}
  foot_contact: {term: foot_contact, feet: ["*_foot"], privileged: true}
  foot_height: {term: foot_height, feet: ["*_foot"], privileged: true}

rewards:
  track: {term: track_velocity, body: trunk, goal: command, width: 0.7, planar: true, weight: 2.5}
  precise: {term: track_velocity, body: trunk, goal: command, width: 0.25, planar: true, weight: 1}
  turn: {term: track_turn_rate, body: trunk, goal: command, width: 0.5, weight: 1.5}
  gait: {term: gait, feet: ["*_foot"], offsets: [0, 0.5, 0.5, 0], weight: 0.7}
  alive: {term: alive, weight: 8.5}
  unload: {term: swing_load, feet: ["*_foot"], offsets: [0, 0.5, 0.5, 0], weight: -2}
  path:
    term: foot_path
    body: trunk
    feet: ["*_foot"]
    offsets: [0, 0.5, 0.5, 0]
    height: 0.069
    weight: -2.5
  clearance:
    {term: foot_clearance, feet: ["*_foot"], offsets: [0, 0.5, 0.5, 0], height: 0.069, weight: -0.5}
  slip: {term: foot_slip, feet: ["*_foot"], weight: -0.1}
  height: {term: base_height, body: trunk, target: 0.319, weight: -17}
  bounce: {term: vertical_speed, body: trunk, weight: -1}
  wobble: {term: roll_pitch_rate, body: trunk, weight: -0.03}
  level: {term: roll_pitch, body: trunk, weight: -4}
  posture: {term: posture, weight: -0.025}
  rest: {term: standing_posture, goal: command, weight: -0.5}
  smooth: {term: action_change, weight: -0.083}
  acceleration: {term: joint_acceleration, weight: -1.9e-07}
  power: {term: power, weight: -0.00051}

metrics:
  velocity_error: {term: velocity_error, body: trunk, goal: command}
  turn_rate_error: {term: turn_rate_error, body: trunk, goal: command}

constraints:
  torque: {limit: 5, cost: {term: joint_torque, threshold: {"*": 14, "*_knee": 17}}}
  joint_speed: {limit: 5, cost: {term: joint_speed, threshold: 14}}
  foot_impact: {limit: 5, cost: {term: contact_force, parts: ["*_foot"], threshold: 180}}
  tilt: {limit: 5, cost: {term: tilt, body: trunk, threshold: 0.2}}
  body_contact: {limit: 1, cost: {term: ground_contact, body: trunk, allowed: ["*_shank"]}}

terminations:
  fallen: {term: ground_clearance, body: trunk, low: 0.16}

randomise:
  mass: [0.8, 1.2]
  friction: [0.7, 1.3]
  gains: [0.9, 1.1]
  armature: [0.8, 1.2]
  centre_of_mass: {body: trunk, offset: 0.021}
  payload: {body: trunk, mass: [0, 0.96]}
  encoder_offset: 0.01
  action_delay: [0, 1]
  pushes: {body: trunk, force: 24, every: 5, duration: 0.2}
  noise: {position: 0.005, velocity: 0.3, gravity: 0.02, spin: 0.1}

safety:
  # These commands hold the home pose under the robot's weight.
  fallback:
    kind: constant
    values: {
      FL_abduction: 0.025, FL_hip: 0.778, FL_knee: -1.417,
      FR_abduction: -0.025, FR_hip: 0.778, FR_knee: -1.417,
      RL_abduction: 0.013, RL_hip: 0.778, RL_knee: -1.4,
      RR_abduction: -0.013, RR_hip: 0.778, RR_knee: -1.4,
    }
  hard_limits:
    toppled: {channel: gravity, labels: [z], high: -0.5}
