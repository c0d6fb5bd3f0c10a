algo: pdo-ppo
minutes: 60
settings:
  smooth_costs: false
  gae_lambda: 0.95
  actor_lr: 0.001
  tails: false
  hidden: [128, 128]
  aim: 0.9
  initial_std: 0.7
  final_std: 0.05
  euler_share: 0.85
