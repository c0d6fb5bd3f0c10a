model: crawler.xml
period: 0.02
episode_steps: 60
home: {hip: 0.2}
zones:
  box: {low: [0.1, -0.1, 0], high: [0.3, 0.05, 0.1]}
  ball: {centre: [0, 0, 0.1], radius: 0.28}
goals:
  target: {low: [0.1, -0.1, 0], high: [0.4, 0.1, 0.2]}
  command: {low: [0, -0.2, -1], high: [0.5, 0.2, 1], labels: [forward, left, turn]}
reset:
  pose: {term: position_noise, scale: 0.04}
  motion: {term: velocity_noise, scale: 1.5}
observations:
  position: {term: joint_position, joints: [hip, ram]}
rewards:
  alive: {term: alive}
safety:
  fallback: {kind: constant, values: {ram: 0, hip: 0.2}}
