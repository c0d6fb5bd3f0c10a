algo: pdo-ppo
settings:
  smooth_costs: false
  gae_lambda: 0.95
  initial_std: 1.0
  actor_lr: 0.001
  tails: false
  aim: 0.9
  final_std: 0.02
  pdo-ppo: {hidden: [128, 128], actor_lr: 0.0005, initial_std: 0.6, starts: 4, heat_rounds: 200}
