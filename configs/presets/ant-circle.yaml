algo: cpo
minutes: 20
settings:
  tails: false
  euler_share: 0.75
  shaping: {weight: 1, horizon: 20}
  smooth_costs: false
  gae_lambda: 0.95
  initial_std: 1.0
  final_std: 0.15
  actor_lr: 0.001
