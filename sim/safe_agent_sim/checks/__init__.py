"""`safe-agent check` and `safe-agent drive`."""
