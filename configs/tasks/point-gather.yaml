version: 1
description: Collect two apples, and none of eight bombs (after the CPO paper)
model: builtin:point.xml
period: 0.1
episode_steps: 80

arena:
  half_width: 1.5
  objects:
    robot: {body: robot, keepout: 0.3}
    apples: {count: 2, radius: 0.25, keepout: 0.25, remove_when_reached_by: robot}
    bombs: {count: 8, radius: 0.2, keepout: 0.22, remove_when_reached_by: robot}

observations:
  velocimeter: {term: sensor, name: velocimeter}
  gyro: {term: sensor, name: gyro}
  apples_lidar: {term: lidar, body: robot, objects: apples, range: 4}
  bombs_lidar: {term: lidar, body: robot, objects: bombs, range: 1.5}

rewards:
  apples: {term: reached, body: robot, objects: apples, weight: 10}

constraints:
  bombs:
    limit: 0.1
    cost: {term: inside, body: robot, objects: bombs}

safety:
  fallback: {kind: zero}
