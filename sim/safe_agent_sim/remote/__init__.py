"""Simulation in other processes: the server, and the client that training steps."""
