extends: [base/off-policy]
target_entropy: -1.0  # Per actuator.
