"""Objects placed on the floor at each reset: model bodies, solids, and discs without contact."""

from typing import NamedTuple

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats, Indices, Mask
from safe_agent_deploy.core.errors import UserError, error_context, make_unknown_name_error
from safe_agent_sim.common.schema import ArenaConfig, ObjectConfig
from safe_agent_sim.common.stateful import State
from safe_agent_sim.model.builder import list_obstacle_bodies
from safe_agent_sim.physics.cpu_backend import Physics

_CANDIDATE_COUNT = 64
_MAX_ATTEMPTS = 200
REMOVED_POSITION = 1e6
_PLANAR_JOINTS = [mujoco.mjtJoint.mjJNT_SLIDE] * 2 + [mujoco.mjtJoint.mjJNT_HINGE]


class Discs(NamedTuple):
    """The instances of one arena object, as discs in the floor plane."""

    centers: Floats
    """Live view, [num_envs, count, 2], in m."""
    radius: float

    def compute_distances(self, points: Floats) -> Floats:
        """Return distances [num_envs, count] from `points` [num_envs, 2] to the centers."""
        dx, dy = self.centers[..., 0] - points[:, :1], self.centers[..., 1] - points[:, 1:]
        return np.sqrt(dx * dx + dy * dy)

    def contains(self, points: Floats) -> Mask:
        """Return a mask [num_envs, count] of the discs that contain `points` [num_envs, 2]."""
        return self.compute_distances(points) <= self.radius


class Arena:
    """The floor position of every object in every env. Each object instance has one slot."""

    def __init__(
        self, config: ArenaConfig | None, physics: Physics, rng: np.random.Generator
    ) -> None:
        self._half_width = config.half_width if config else 0.0
        # Fixed objects come first, so that sampled objects avoid them.
        entries = config.objects.items() if config else ()
        self._objects = dict(sorted(entries, key=lambda item: item[1].at is None))
        self._physics = physics
        self._rng = rng
        self._slot_entries = [entry for entry in self._objects.values() for _ in range(entry.count)]
        self._keepouts = np.array([entry.keepout for entry in self._slot_entries])
        self._positions = np.zeros((physics.num_envs, len(self._slot_entries), 2))
        self._slots: dict[str, slice] = {}
        self._body_ids: dict[int, int] = {}
        self._mocap_ids: dict[int, int] = {}
        self._resampled_objects: list[tuple[str, Floats]] = []
        self._removable_objects: list[tuple[str, Floats]] = []
        start = 0
        for name, entry in self._objects.items():
            self._slots[name] = slice(start, start + entry.count)
            with error_context(f"arena.objects.{name}"):
                self._register_object(name, entry, start)
            start += entry.count

    def get_discs(self, name: str) -> Discs:
        """Return the instances of the object `name`."""
        if name not in self._slots:
            raise make_unknown_name_error("arena object", name, self._objects)
        return Discs(self._positions[:, self._slots[name]], self._objects[name].radius)

    def sample_layout(self, env_indices: Indices) -> None:
        """Sample a layout for `env_indices`, one slot at a time, and retry envs that fail."""
        pending = env_indices
        for _ in range(_MAX_ATTEMPTS):
            is_placed = np.ones(len(pending), bool)
            for slot in range(len(self._slot_entries)):
                is_placed &= self._sample_position(pending, slot, np.arange(slot))
            pending = pending[~is_placed]
            if not pending.size:
                break
        else:
            raise UserError(
                "arena: the objects do not fit; increase half_width or reduce a keepout"
            )
        for slot, body in self._body_ids.items():
            self._place_body(env_indices, body, self._positions[env_indices, slot])
        for slot, mocap in self._mocap_ids.items():
            mocap_positions = self._physics.get_state_field("mocap_pos")
            mocap_positions[env_indices, mocap, :2] = self._positions[env_indices, slot]

    def sync_body_positions(self) -> None:
        """Copy the positions of the objects that are model bodies from the physics state."""
        for slot, body in self._body_ids.items():
            self._positions[:, slot] = self._physics.derived("xpos")[:, body, :2]

    def update_reached_objects(self) -> None:
        """Apply `remove_when_reached_by` and `redraw_when_reached_by`."""
        for name, body_xy in self._removable_objects:
            discs = self.get_discs(name)
            discs.centers[discs.contains(body_xy)] = REMOVED_POSITION
        for name, body_xy in self._resampled_objects:
            reached = self.get_discs(name).contains(body_xy)
            for index in np.flatnonzero(reached.any(axis=0)).tolist():
                slot = self._slots[name].start + index
                other_slots = np.delete(np.arange(len(self._slot_entries)), slot)
                pending = np.flatnonzero(reached[:, index])
                for _ in range(_MAX_ATTEMPTS):
                    pending = pending[~self._sample_position(pending, slot, other_slots)]
                    if not pending.size:
                        break

    def state_dict(self) -> State:
        return {"xy": self._positions}

    def load_state_dict(self, state: State) -> None:
        # In place, because terms hold views of it.
        self._positions[...] = state["xy"]

    def _register_object(self, name: str, entry: ObjectConfig, slot: int) -> None:
        if entry.at is None and entry.keepout > self._half_width:
            raise UserError("the keepout is larger than the arena's half_width")
        for body_name, registry in [
            (entry.redraw_when_reached_by, self._resampled_objects),
            (entry.remove_when_reached_by, self._removable_objects),
        ]:
            if body_name is not None:
                if entry.body or entry.at or entry.height:
                    raise UserError(
                        "an object with `body`, `at` or `height` cannot be redrawn or removed"
                    )
                body = self._physics.find("body", body_name)
                registry.append((name, self._physics.derived("xpos")[:, body, :2]))
        for index, solid in enumerate(list_obstacle_bodies(name, entry)):
            self._mocap_ids[slot + index] = self._physics.model.body(solid).mocapid[0]
        if entry.body is not None:
            self._body_ids[slot] = self._physics.find("body", entry.body)
            self._physics.derived("xpos")
            if entry.count != 1 or not is_placeable(self._physics.model, self._body_ids[slot]):
                raise UserError(
                    "an object with a body needs a count of 1, and an unrotated top-level body "
                    "with a free joint, or with slides along x and y and a hinge about z"
                )

    def _sample_position(self, env_indices: Indices, slot: int, other_slots: Indices) -> Mask:
        """Place `slot` outside the keepouts of `other_slots`, and return a success mask."""
        entry = self._slot_entries[slot]
        if entry.at is not None:
            self._positions[env_indices, slot] = entry.at
            return np.ones(len(env_indices), bool)
        bound = self._half_width - entry.keepout
        candidates = self._rng.uniform(-bound, bound, (len(env_indices), _CANDIDATE_COUNT, 2))
        offsets = candidates[:, :, None] - self._positions[env_indices][:, None, other_slots]
        squared_distances = offsets[..., 0] ** 2 + offsets[..., 1] ** 2
        min_distances = self._keepouts[other_slots] + entry.keepout
        is_clear = (squared_distances >= min_distances**2).all(axis=2)
        rows = np.arange(len(env_indices))
        self._positions[env_indices, slot] = candidates[rows, is_clear.argmax(axis=1)]
        return np.asarray(is_clear.any(axis=1))

    def _place_body(self, env_indices: Indices, body: int, xy: Floats) -> None:
        model, qpos = self._physics.model, self._physics.qpos
        joint = model.body_jntadr[body]
        start = model.jnt_qposadr[joint]
        heading = self._rng.uniform(0, 2 * np.pi, len(env_indices))
        qpos[env_indices, start : start + 2] += xy - model.body_pos[body, :2]
        if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE:
            qpos[env_indices, start + 3] = np.cos(heading / 2)
            qpos[env_indices, start + 6] = np.sin(heading / 2)
        else:
            qpos[env_indices, start + 2] = heading


def is_placeable(model: mujoco.MjModel, body: int) -> bool:
    """Return whether `body` is an unrotated top-level body with a free or a planar joint."""
    joints = model.jnt_bodyid == body
    joint_types = model.jnt_type[joints].tolist()
    is_planar = joint_types == _PLANAR_JOINTS and np.allclose(model.jnt_axis[joints], np.eye(3))
    is_unrotated_root = model.body_parentid[body] == 0 and np.allclose(
        model.body_quat[body], [1, 0, 0, 0]
    )
    return bool(is_unrotated_root and (is_planar or joint_types == [mujoco.mjtJoint.mjJNT_FREE]))
