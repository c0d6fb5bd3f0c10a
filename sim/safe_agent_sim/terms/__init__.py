"""The named terms of a task file.

A term is a public factory function in one of these modules. It takes the `World`, and the keys of
its task-file entry as keyword arguments. It runs once, and returns a function that computes the
term for all envs. Wherever a term takes a site, a body's name selects that body's origin, except in
`range_scan`.
"""

from safe_agent_sim.common.term_types import Breach, Observation

__all__ = ["Breach", "Observation"]
