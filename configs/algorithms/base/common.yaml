# Defaults of every algorithm. docs/training.md describes the keys.
# A file's `extends` lists the files that it overrides, in increasing precedence.
tails: true
gamma: 0.99
round_steps: 64
trial_episodes: 12
audit_episodes: 64
euler_share: 0.0
fast_share: 0.9
device: cpu
bfloat16: true
checkpoint_seconds: 60.0
