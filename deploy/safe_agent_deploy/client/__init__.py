"""`Client` and `Controller`, which a robot program calls."""
