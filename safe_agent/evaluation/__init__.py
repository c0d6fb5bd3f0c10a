"""Closed-loop evaluation of a bundle, its video and its report. It imports no torch."""
