# How export trains a recovery policy. `settings` replaces the algorithm's defaults.
settings: {robots: 128, warmup_rounds: 1, multiplier: {rule: fixed}}
