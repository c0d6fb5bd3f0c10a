"""Stepping of a `CheckpointSelector` without an `EvaluationScheduler`."""


def run_validation_slice(selector):
    """Run one slice of the active or the next validation."""
    if selector.validator.is_active or selector.start_validation():
        selector.continue_validation(selector.validator.slice_steps)
