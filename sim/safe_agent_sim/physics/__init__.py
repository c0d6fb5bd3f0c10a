"""Batched MuJoCo simulation."""
