algo: pdo-ppo
recovery: pdo-td3
minutes: 2
settings:
  hold_steps: 4
  return_steps: 8
  round_steps: 128
  smooth_costs: false
  gae_lambda: 0.95
  initial_std: 1.0
  final_std: 0.15
  actor_lr: 0.001
