extends: [base/on-policy]
max_kl: 0.02
damping: 0.1
cg_iterations: 10
