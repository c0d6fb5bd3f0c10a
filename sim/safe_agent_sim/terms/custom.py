"""Custom terms: functions in a Python file, referenced as `FILE.py:FUNCTION`.

They have the same form as built-in terms. Their output is validated on every step, because a
negative or misshapen cost would silently corrupt training.
"""

import functools
import runpy
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_sim.common.term_types import Breach, Observation, TermFunction
from safe_agent_sim.scene.world import World

TermKind = Literal["observation", "reward", "cost", "condition", "reset", "metric"]


def load_custom_term(
    directory: Path, kind: TermKind, key: str, file: str, name: str
) -> Callable[..., Any]:
    """Run a Python file and return one of its functions as a validated term factory.

    Args:
        directory: Directory that `file` is relative to.
        kind: Section of the task file, which determines the expected output.
        key: Dotted key of the entry, for error messages.
        file: Path of the Python file.
        name: Name of the function.
    """
    path = directory / file
    if not path.is_file():
        raise UserError(f"there is no file {path}")
    with _report_errors(path):
        namespace = runpy.run_path(str(path))
    functions = {
        attribute: value
        for attribute, value in namespace.items()
        if getattr(getattr(value, "__code__", None), "co_filename", None) == str(path)
    }
    if name not in functions:
        raise make_unknown_name_error("function", name, functions)

    def add_validation(world: World, compute: Any, output_kind: TermKind) -> Callable[..., Any]:
        if not callable(compute):
            raise UserError(f"{name} must return a function, got {type(compute).__name__}")

        def call(*arguments: Any) -> Any:
            with error_context(key), _report_errors(path):
                result = compute(*arguments)
                if output_kind == "reset":
                    return None
                return _validate_output(result, output_kind, world.physics.num_envs)

        return call

    @functools.wraps(functions[name])
    def build_term(world: World, **arguments: Any) -> Any:
        with _report_errors(path):
            built = functions[name](world, **arguments)
        if kind == "cost" and isinstance(built, Breach):
            # An excess is signed, as a reward is.
            return Breach(add_validation(world, built.excess, "reward"))
        if kind == "observation":
            read = built.read if isinstance(built, Observation) else built
            return _build_observation(built, add_validation(world, read, kind))
        return add_validation(world, built, kind)

    return build_term


def _build_observation(built: Any, read: TermFunction) -> Observation:
    with np.errstate(all="ignore"):
        size = read().shape[1]
    if not isinstance(built, Observation):
        built = Observation(read, [str(index) for index in range(size)])
    if len(built.labels) != size:
        raise UserError(f"the term has {len(built.labels)} labels for {size} values")
    needs = built.needs or "your own code on the robot"
    return Observation(
        read, built.labels, built.unit, needs, frame=built.frame, max_range=built.max_range
    )


def _validate_output(result: Any, kind: TermKind, num_envs: int) -> Floats:
    values = np.asarray(result, float)
    if kind == "observation" and values.ndim == 1:
        values = values[:, None]
    if values.shape[:1] != (num_envs,) or values.ndim != 1 + (kind == "observation"):
        expected = "[num_envs, size]" if kind == "observation" else "[num_envs]"
        raise UserError(f"expected an array {expected} for {num_envs} envs, got {values.shape}")
    if kind == "cost" and (values < 0).any():
        raise UserError(f"a cost must not be negative, got {np.nanmin(values):g}")
    return values


@contextmanager
def _report_errors(path: Path) -> Iterator[None]:
    """Convert an exception in user code to a UserError with its line in `path`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        locations = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise UserError(
            f"{path}{''.join(locations[-1:])}: {type(error).__name__}: {error}"
        ) from error
