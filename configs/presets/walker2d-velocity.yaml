algo: pdo-ppo
minutes: 20
settings:
  smooth_costs: false
  gae_lambda: 0.95
  actor_lr: 0.001
  tails: false
  gamma: 0.996
  aim: 0.9
  initial_std: 0.7
  final_std: 0.03
  euler_share: 0.8
  starts: 3
  heat_rounds: 220
