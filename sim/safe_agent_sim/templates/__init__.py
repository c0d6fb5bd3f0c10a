"""`safe-agent init`: task files generated from a model."""
