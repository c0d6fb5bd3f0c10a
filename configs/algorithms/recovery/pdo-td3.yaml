extends: [recovery/common]
penalty_fraction: 0.12
width_scale: 0.6
settings:
  round_steps: 32
  round_updates: 160
  return_steps: 2
  actor_lr: 5e-4
  ramp: 0
  last_lr_share: 0.05
  critic_hidden: [128, 128]
