"""Resolution of a task name or a stored task to an environment factory."""
