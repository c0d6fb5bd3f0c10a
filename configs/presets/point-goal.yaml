algo: pdo-td3
recovery: pdo-td3
settings:
  smooth_costs: false
  gae_lambda: 0.95
  initial_std: 1.0
  final_std: 0.15
  actor_lr: 0.001
  # One step's thrust barely moves this robot, so its effect would be lost in a critic's error.
  hold_steps: 4
  return_steps: 8
  round_steps: 128
  aim: 0.6
  # Costs come in a few long bursts, so a smaller batch's cost gradient is mostly noise.
  cpo: {robots: 256, aim: 0.5, audit_episodes: 128}
