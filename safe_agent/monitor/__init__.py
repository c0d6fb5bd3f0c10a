"""Fitting and calibration of the guards and the monitor, for an actor from any algorithm."""
