"""A user's reward term, for a run directory that holds Python code."""


def slowness(world):
    return lambda: -abs(world.physics.qvel).sum(axis=1)
