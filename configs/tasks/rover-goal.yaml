version: 1
description: Drive a rover to one goal after another, 10 cm clear of ten obstacles
model: builtin:rover.xml
period: 0.1
episode_steps: 300

actions:
  wheels:
    term: differential
    left: [left_wheel]
    right: [right_wheel]
    wheel_radius: 0.06
    track: 0.22
    forward: [-0.2, 0.8]
    max_turn: 2
    kd: 0.1
    max_torque: 0.4

arena:
  half_width: 2.2
  objects:
    rover: {body: rover, keepout: 0.3}
    goal: {radius: 0.25, keepout: 0.25, redraw_when_reached_by: rover}
    obstacles: {count: 10, radius: 0.2, keepout: 0.3, height: 0.4}

observations:
  scan: {term: range_scan, site: scanner, range: 1.5, rays: 18, field_of_view: 240}
  goal: {term: object_position, body: rover, objects: goal}
  wheels: {term: joint_velocity, joints: [left_wheel, right_wheel]}

rewards:
  approach: {term: progress, body: rover, objects: goal}
  arrive: {term: reached, body: rover, objects: goal}

constraints:
  clearance:
    limit: 10
    cost: {term: inside, body: rover, objects: obstacles, margin: 0.27}

randomise:
  mass: [0.8, 1.2]
  friction: [0.7, 1.1]
  noise: {scan: 0.01, wheels: 0.1}

safety:
  fallback: {kind: zero}
