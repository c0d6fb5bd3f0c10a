extends: [pdo-ppo]
adjust_after: 60
adjust_updates: 256
