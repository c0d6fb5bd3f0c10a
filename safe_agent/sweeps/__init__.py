"""Training a grid of runs on Ray, and comparing them across seeds."""
