algo: cpo
# A stroke's reward arrives seconds later.
settings:
  tails: false
  gamma: 0.998
  final_std: 0.03
  euler_share: 0.75
  smooth_costs: false
  gae_lambda: 0.95
  initial_std: 1.0
  actor_lr: 0.001
