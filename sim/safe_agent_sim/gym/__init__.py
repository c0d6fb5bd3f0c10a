"""Gymnasium adapters: Gymnasium envs as a `VecEnv`, and tasks as Gymnasium envs."""
