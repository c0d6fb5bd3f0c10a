algo: pdo-ppo
minutes: 30
settings:
  smooth_costs: false
  actor_lr: 0.001
  tails: false
  aim: 0.9
  # With more noise, the effort penalty exceeds the alive reward.
  initial_std: 0.5
  final_std: 0.03
  euler_share: 0.65
  gae_lambda: 0.9
  # The noise decays early, and small policy steps would then not improve a jerky gait.
  pdo-ppo: {max_kl: 0.12}
