extends: [base/common, base/primal-dual]
hidden: [128, 128]
critic_hidden: null
activation: relu
aim: 0.7
robots: 64
warmup_rounds: 3
rounds_per_trial: 2
rounds_per_audit: 24
batch_size: 256
round_updates: 256
replay_size: 1000000
actor_lr: 0.001
critic_lr: 0.001
last_lr_share: 0.1
return_steps: 3
hold_steps: 1
ramp: 0.3
target_rate: 0.01
average_rate: 0.01
reward_critics: 2
actor_delay: 2
multiplier: {kp: 0.2, ki: 0.05, signal: episodes}
