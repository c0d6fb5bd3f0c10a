"""Offscreen rendering."""
