"""Reading MJCF and URDF files: their sources, size limits and defaults."""
