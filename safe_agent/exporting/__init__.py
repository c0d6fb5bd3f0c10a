"""Conversion of a run to a bundle."""
