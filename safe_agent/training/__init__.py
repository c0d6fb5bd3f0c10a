"""The training loop, checkpoint selection and the run directory."""
