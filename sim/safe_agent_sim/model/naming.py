"""Names of model elements, and labels of the columns of `qpos` and `qvel`."""

from collections.abc import Collection, Container, Iterable, Mapping
from contextlib import suppress

import mujoco

from safe_agent_deploy.core.arrays import Indices
from safe_agent_deploy.core.errors import make_unknown_name_error
from safe_agent_sim.common.name_patterns import expand_patterns

FREE, BALL, SLIDE, HINGE = (int(mujoco.mjtJoint(kind)) for kind in range(4))

_COUNT_FIELDS = {"joint": "njnt", "actuator": "nactuator"}
_QPOS_SUFFIXES = {FREE: ("x", "y", "z", "qw", "qx", "qy", "qz"), BALL: ("qw", "qx", "qy", "qz")}
_QVEL_SUFFIXES = {FREE: ("vx", "vy", "vz", "wx", "wy", "wz"), BALL: ("wx", "wy", "wz")}


def get_by_name[T](kind: str, items: Mapping[str, T], name: str) -> T:
    """Return `items[name]`, or raise a `UserError` that lists the valid names of this `kind`."""
    if name not in items:
        raise make_unknown_name_error(kind, name, items)
    return items[name]


def require_known_names(kind: str, names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise `UserError` for the first of `names` that is not in `valid_names`."""
    for name in names:
        if name not in valid_names:
            raise make_unknown_name_error(kind, name, valid_names)


def list_names(model: mujoco.MjModel, kind: str) -> list[str]:
    """Return the name of each element of `kind`. Unnamed ones get a name such as `joint3`."""
    count = getattr(model, _COUNT_FIELDS.get(kind, f"n{kind}"))
    names = [getattr(model, kind)(index).name for index in range(count)]
    used = set(names)
    return [name or make_unique_name(f"{kind}{index}", used) for index, name in enumerate(names)]


def list_scalar_joint_names(model: mujoco.MjModel) -> list[str]:
    """Return the names of the hinge and slide joints."""
    joints = zip(list_names(model, "joint"), model.jnt_type.tolist(), strict=True)
    return [name for name, joint_type in joints if joint_type in (HINGE, SLIDE)]


def expand_scalar_joints(model: mujoco.MjModel, patterns: Iterable[str]) -> list[str]:
    """Return the joint names in `patterns`, in which a pattern matches hinge and slide joints."""
    names = list_names(model, "joint")
    return expand_patterns("joint", patterns, names, list_scalar_joint_names(model))


def make_unique_name(name: str, used: Container[str]) -> str:
    """Append underscores to `name` until it is not in `used`."""
    return make_unique_name(f"{name}_", used) if name in used else name


def find_index(model: mujoco.MjModel, kind: str, name: str) -> int:
    """Return the index of the element of `kind` with a name from `list_names`."""
    # Listing all names on every call would make task construction quadratic in the joint count.
    with suppress(KeyError, TypeError):
        if name and (element := getattr(model, kind)(name)).name == name:
            return int(element.id)
    return get_by_name(
        kind, {key: index for index, key in enumerate(list_names(model, kind))}, name
    )


def get_qpos_columns(model: mujoco.MjModel, joints: list[int]) -> dict[str, int]:
    """Map the label of each position coordinate of `joints` to its column in `qpos`."""
    return _get_columns(model, joints, model.jnt_qposadr, _QPOS_SUFFIXES)


def get_qvel_columns(model: mujoco.MjModel, joints: list[int]) -> dict[str, int]:
    """Map the label of each velocity coordinate of `joints` to its column in `qvel`."""
    return _get_columns(model, joints, model.jnt_dofadr, _QVEL_SUFFIXES)


def _get_columns(
    model: mujoco.MjModel,
    joints: list[int],
    addresses: Indices,
    suffixes: dict[int, tuple[str, ...]],
) -> dict[str, int]:
    names = list_names(model, "joint")
    columns: dict[str, int] = {}
    for joint in joints:
        joint_type = int(model.jnt_type[joint])
        labels = [f"{names[joint]}.{suffix}" for suffix in suffixes.get(joint_type, ())]
        for offset, label in enumerate(labels or [names[joint]]):
            columns[label] = int(addresses[joint]) + offset
    return columns
