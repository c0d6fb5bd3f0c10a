"""The vectorized environment, its managers and its episode statistics."""
