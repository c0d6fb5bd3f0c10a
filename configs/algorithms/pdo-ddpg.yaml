# TD3 without twin critics, delayed actor updates or target smoothing.
extends: [pdo-td3]
reward_critics: 1
actor_delay: 1
target_noise: 0.0
