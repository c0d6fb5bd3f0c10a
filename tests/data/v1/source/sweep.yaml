version: 1
tasks: [arm.yaml]
algos: [pdo-ppo]
seeds: [0]
steps: 512
cores: 1
set: {gamma: 0.95}
grid:
  constraints.speed.limit: [8, 30]
