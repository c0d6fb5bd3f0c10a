extends: [base/on-policy, base/primal-dual]
actor_lr: 0.003
epochs: 5
clip: 0.2
max_kl: 0.04
