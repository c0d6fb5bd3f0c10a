"""The `safe-agent` command."""
