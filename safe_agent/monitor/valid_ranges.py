"""Default `plausible` ranges, for the channels that declare none in the task file."""

from msgspec.structs import replace

from safe_agent.models.normalizer import Normalizer
from safe_agent_deploy.core.spec import Spec

_MARGIN_SPANS = 3.0
_MIN_SPAN = 1.0
"""For a value that is constant in simulation, but not on a real sensor."""


def add_plausible_ranges(spec: Spec, normalizer: Normalizer) -> Spec:
    """Return `spec` with ranges derived from the extremes that `normalizer` has recorded.

    They are wide, so they reject a broken sensor or a wrong unit but not an unusual motion.
    """
    minimum, maximum = normalizer.minimum, normalizer.maximum
    margin = _MARGIN_SPANS * (maximum - minimum).clamp(min=_MIN_SPAN)
    ranges = zip((minimum - margin).tolist(), (maximum + margin).tolist(), strict=True)
    channels = []
    for channel in spec.channels:
        measured = tuple(next(ranges) for _ in channel.labels)
        channels.append(replace(channel, plausible=channel.plausible or measured))
    return replace(spec, channels=tuple(channels))
