recovery: pdo-td3
algo: pdo-td3
minutes: 5
# A few episodes stuck at an obstacle cause most of the cost, so it needs a wide margin.
settings:
  gamma: 0.97
  aim: 0.5
  smooth_costs: false
  gae_lambda: 0.95
  initial_std: 1.0
  final_std: 0.15
  actor_lr: 0.001
