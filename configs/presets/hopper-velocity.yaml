algo: cpo
minutes: 5
settings:
  smooth_costs: false
  gae_lambda: 0.95
  actor_lr: 0.001
  tails: false
  # The horizon must span the second before a fall, or lunging has a higher return than hopping.
  gamma: 0.994
  aim: 0.9
  # With less noise it learns to stand still.
  initial_std: 1.5
  final_std: 0.03
  critic_epochs: 4
  euler_share: 0.75
  cpo:
    # A fast start raises the return; a short horizon or few validation episodes miss its falls.
    gamma: 0.997
    audit_episodes: 160
    rounds_per_audit: 30
    robots: 256
    euler_share: 0.5
    starts: 3
    heat_rounds: 130
