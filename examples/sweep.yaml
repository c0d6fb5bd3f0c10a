# safe-agent sweep examples/sweep.yaml --out runs/sweep
# Four configurations with three seeds each: twelve one-minute runs, each on two cores.
version: 1
tasks: [point-circle]
algos: [cpo, pdo-td3]
seeds: [0, 1, 2]
minutes: 1
set:
  gamma: 0.99
grid:
  constraints.walls.limit: [10, 25]
