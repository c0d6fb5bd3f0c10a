multiplier: {rule: pid, initial: 0.0, kp: 0.5, ki: 0.03, kd: 0.0}
