extends: [base/off-policy]
target_noise: 0.1
saturation_penalty: 0.01
exploration_noise: 0.2
