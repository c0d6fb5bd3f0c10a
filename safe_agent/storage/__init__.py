"""Rollouts and the replay buffer."""
