"""Exclusion of a model's `<default>` settings from the elements that a task adds."""

import mujoco

_METADATA = {"name", "id", "info", "signature", "classname", "compiler", "plugin", "userdata"}
_PRESERVED_FIELDS = _METADATA | {"trntype", "target", "path"}


def reset_defaults(element: mujoco.MjsActuator | mujoco.MjsTendon) -> None:
    """Restore MuJoCo's built-in defaults, so that no inherited spring or delay applies."""
    spec = mujoco.MjSpec()
    is_tendon = isinstance(element, mujoco.MjsTendon)
    reference = spec.add_tendon() if is_tendon else spec.add_actuator()
    for key, member in vars(type(reference)).items():
        if isinstance(member, property) and member.fset and key not in _PRESERVED_FIELDS:
            setattr(element, key, getattr(reference, key))
