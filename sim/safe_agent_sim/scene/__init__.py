"""The arena, goals and domain randomization of an episode."""
