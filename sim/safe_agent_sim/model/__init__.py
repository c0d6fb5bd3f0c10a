"""The task and its compiled MuJoCo model."""
