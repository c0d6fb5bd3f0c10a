recovery: pdo-td3
algo: cpo
minutes: 5
settings:
  smooth_costs: false
  gae_lambda: 0.95
  initial_std: 1.0
  final_std: 0.15
  actor_lr: 0.001
