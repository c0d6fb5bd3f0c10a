"""The node: request handling, its server loop and replay."""
