extends: [recovery/common]
penalty_fraction: 0.4
width_scale: 1.0
settings:
  round_steps: 64
  batch_size: 512
  max_kl: 0.03
  gae_lambda: 0.95
  initial_std: 0.6
  final_std: 0.6
  # The environment's costs are already smoothed.
  smooth_costs: false
