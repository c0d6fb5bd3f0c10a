"""The task schema, term loading and state serialization."""
