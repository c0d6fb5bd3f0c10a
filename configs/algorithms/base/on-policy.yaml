extends: [base/common]
hidden: [64, 64]
activation: silu
aim: 0.8
robots: 128
warmup_rounds: 1
rounds_per_trial: 12
rounds_per_audit: 40
batch_size: 512
critic_lr: 0.004
critic_epochs: 3
gae_lambda: 0.9
starts: 1
heat_rounds: 250
initial_std: 0.5
final_std: 0.1
smooth_costs: true
shared_cost_critic: true
tighten_share: 0.0
shaping: {weight: 0.0, horizon: 20}
