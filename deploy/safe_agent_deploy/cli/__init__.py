"""The `safe-node` command."""
