# `safe-agent init` gives these settings to every legged robot.
algo: pdo-ppo
minutes: 10
settings:
  pdo-ppo:
    # A mean cost this far below its limit keeps nearly every episode within the limit.
    aim: 0.25
    # The gait forms first, and the limits tighten afterwards.
    tighten_share: 0.7
    hidden: [128, 128]
    activation: relu
    tails: false
    gamma: 0.96
    gae_lambda: 0.85
    initial_std: 0.25
    final_std: 0.035
    robots: 256
    round_steps: 24
    batch_size: 1024
    epochs: 4
    critic_epochs: 2
    actor_lr: 0.003
    critic_lr: 0.003
    max_kl: 0.03
    trial_episodes: 16
    rounds_per_trial: 40
    rounds_per_audit: 100
