"""Batched CPU simulation of one MuJoCo model, with the array views that terms read."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

import msgspec
import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from safe_agent_deploy.core.arrays import Floats, Indices, Mask
from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.common.name_patterns import expand_patterns
from safe_agent_sim.common.stateful import State
from safe_agent_sim.model.builder import SpecModifier
from safe_agent_sim.model.naming import FREE, find_index, list_names
from safe_agent_sim.model.task import Task
from safe_agent_sim.physics.derived_fields import (
    get_required_modifiers,
    get_trigger_sensor,
    needs_dynamics,
)
from safe_agent_sim.physics.free_body import FreeBody
from safe_agent_sim.physics.initial_state import StateInitializer
from safe_agent_sim.physics.simplification import Simplification

MAX_JOINT_SPEED = 1e4
"""In rad/s or m/s. MuJoCo's own limit of 1e10 is reached many steps after a divergence."""
MAX_RECORD_BYTES = 2**31

_NO_STAGE = int(mujoco.mjtStage.mjSTAGE_NONE)
_EULER, _RK4 = int(mujoco.mjtIntegrator.mjINT_EULER), int(mujoco.mjtIntegrator.mjINT_RK4)
_SENSORS_DISABLED = int(mujoco.mjtDisableBit.mjDSBL_SENSOR)
_CONSTRAINTS_DISABLED = int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT)
_VELOCITY_STAGE = int(mujoco.mjtStage.mjSTAGE_VEL)


class _SensorSwitch(NamedTuple):
    """A per-environment model field, with its values outside and during the substeps."""

    values: Indices
    normal: Indices | int
    suspended: Indices | int


class Physics:
    """`num_envs` simulations of one model. Every array has a leading axis of size `num_envs`.

    A view is an array that is updated in place by each step and reset.
    """

    def __init__(self, task: Task, model: mujoco.MjModel, num_envs: int, threads: int) -> None:
        """`model` is the task's, possibly with added sensors. `threads=0` uses all usable cores."""
        self.model = model
        self.period = task.config.period
        self.num_envs = num_envs
        self._substeps = task.substeps
        self._lagged = task.config.physics.lagged
        # MuJoCo's default would include the cores outside this process's affinity mask.
        threads = threads or len(os.sched_getaffinity(0))
        # Only a viewer reads `bvh_active`, and clearing it on each step is slow for large meshes.
        model.vis.global_.bvactive = 0
        self._batch = Batch(model, num_envs, threads, self._lagged or needs_persistence(model))
        self._home = task.robot.home
        actuators = task.robot.actuators.values()
        self._control_columns = np.array([actuator.column for actuator in actuators], np.intp)
        self._initializer = StateInitializer(self._batch)
        self.qpos: Floats = self._batch.qpos
        self.qvel: Floats = self._batch.qvel
        self.ctrl: Floats = self._batch.ctrl
        self.commands: Floats = np.zeros((num_envs, len(actuators)))
        """The last commands of the policy's actuators, [num_envs, actuator count]."""
        self._derived_fields: dict[str, Floats] = {}
        self._read_sensors: Mask = np.zeros(model.nsensor, bool)
        self._needs_dynamics = False
        self._free_bodies: dict[int, FreeBody] = {}
        self.requested_modifiers: dict[str, SpecModifier] = {}
        """The model changes that the requested fields require."""
        self._records: dict[str, Floats] = {}
        self._recorded_sensors: Mask = np.zeros(model.nsensor, bool)
        self._sensor_switch: _SensorSwitch | None = None
        self._previous_values: list[tuple[Floats, Floats]] = []
        self._uses_euler = False
        self.simplification = Simplification()
        self._simplified_records: dict[str, Floats] = {}
        """The buffers that replace `_records` while there are fewer substeps."""
        self.distinct_substeps: Indices | slice = slice(None)
        """Selects one row of a record per simulated step. Read it on each step, for speed only."""

    def list_names(self, kind: str) -> list[str]:
        """Return the names of the elements of `kind`, such as "joint" or "body"."""
        return list_names(self.model, kind)

    def find(self, kind: str, name: str) -> int:
        """Return the index of the element of `kind` that is called `name`."""
        return find_index(self.model, kind, name)

    def find_joints(self, include: Iterable[str] | None, exclude: Iterable[str] = ()) -> list[int]:
        """Return the indices of the joints in `include` (default: all) and not in `exclude`."""
        names = self.list_names("joint")
        excluded = set(expand_patterns("joint", exclude, names))
        names = names if include is None else expand_patterns("joint", include, names)
        return [self.find("joint", name) for name in names if name not in excluded]

    def derived(self, field: str) -> Floats:
        """Return a view of an `MjData` field that MuJoCo computes from the state."""
        if field == "sensordata":
            self._read_sensors[:] = True
        return self._bind_field(field)

    def read_sensors(self, addresses: Iterable[int]) -> Floats:
        """As `derived("sensordata")`, but valid only for the sensors at `addresses`."""
        self._read_sensors |= np.isin(self.model.sensor_adr, list(addresses))
        return self._bind_field("sensordata")

    def find_free_body(self, body: int) -> FreeBody | None:
        """Return views of `body` that need no forward pass, if it has a free joint."""
        model, joint = self.model, self.model.body_jntadr[body]
        if self._lagged or joint < 0 or model.jnt_type[joint] != FREE:
            return None
        if body not in self._free_bodies:
            self._free_bodies[body] = FreeBody(
                self.qpos[:, model.jnt_qposadr[joint] :][:, :7],
                self.qvel[:, model.jnt_dofadr[joint] :][:, :6],
            )
        return self._free_bodies[body]

    def _bind_field(self, field: str) -> Floats:
        if field not in self._derived_fields:
            self._request_field(field)
            self._suspend_sensors()
            self._derived_fields[field] = self._batch.bind(field)
        self._needs_dynamics = needs_dynamics(self.model, self._derived_fields, self._read_sensors)
        return self._derived_fields[field]

    def record_field(self, field: str) -> Floats:
        """Return a view of `field` after each `mj_step` of the last period.

        The shape is [num_envs, substeps, ...]. An environment's rows are zero from its reset until
        its first step. If a simplification takes fewer steps, each one fills several rows.
        """
        self._request_field(field)
        if field == "sensordata":
            self._recorded_sensors[:] = True
        elif trigger := get_trigger_sensor(field):
            self._recorded_sensors |= np.array(self.list_names("sensor"), str) == trigger
        return self._allocate_record(field)

    def record_sensors(self, addresses: Iterable[int]) -> Floats:
        """As `record_field("sensordata")`, but valid only for the sensors at `addresses`."""
        self._request_field("sensordata")
        self._recorded_sensors |= np.isin(self.model.sensor_adr, list(addresses))
        return self._allocate_record("sensordata")

    def _request_field(self, field: str) -> None:
        self.requested_modifiers |= get_required_modifiers(self.model, field)

    def _allocate_record(self, field: str) -> Floats:
        if field not in self._records:
            value = getattr(mujoco.MjData(self.model), field)
            template = np.asarray(value, np.int32 if isinstance(value, int) else None)
            shape = (self.num_envs, self._substeps, *template.shape)
            if math.prod(shape) * template.itemsize > MAX_RECORD_BYTES:
                raise UserError(
                    f"recording {field} at every physics step, with shape {shape}, exceeds "
                    f"{MAX_RECORD_BYTES >> 30} GiB; use fewer environments, "
                    "contact pairs or timesteps"
                )
            self._records[field] = np.zeros(shape, template.dtype)
        self._suspend_sensors()
        return self._records[field]

    def _suspend_sensors(self) -> None:
        """Skip sensors on substeps, unless they are recorded or the model delays or lags them."""
        model = self.model
        if not model.nsensor or model.nhistory or self._lagged:
            return
        if self._recorded_sensors.any():
            field, normal = "sensor_needstage", model.sensor_needstage
            suspended = np.where(self._recorded_sensors, normal, _NO_STAGE)
        else:
            field, normal = "opt.disableflags", model.opt.disableflags
            suspended = normal | _SENSORS_DISABLED
        self._sensor_switch = _SensorSwitch(self._batch.expand(field), normal, suspended)

    def get_state_field(self, field: str) -> Floats:
        """Return a writable view of a state field of `MjData`."""
        values: Floats = self._batch.bind(field)
        return values

    def get_model_field(self, field: str) -> Floats:
        """Return a per-environment model field. Call `update_model_constants` after writing it."""
        values: Floats = self._batch.expand(field)
        return values

    def update_model_constants(self, env_indices: Indices) -> None:
        """Recompute the constants that depend on model fields, as `mj_setConst` does."""
        self._batch.set_const(env_indices)

    def copy_data(self, env_index: int, out: mujoco.MjData) -> mujoco.MjData:
        """Copy one environment's complete `MjData` into `out`, for fields that are not batched."""
        self._batch.get_data(env_index, out)
        if not self._batch.persistent:
            mujoco.mj_forward(self._batch.get_model(env_index), out)
        return out

    def track_previous(self, view: Floats) -> Floats:
        """Return an array that holds the values of `view` at the start of the last step."""
        previous = view.copy()
        self._previous_values.append((previous, view))
        return previous

    def set_integrator(self, use_euler: bool) -> None:
        """Switch an RK4 model to Euler integration, at under a third of the cost, or back."""
        if self.model.opt.integrator == _RK4 and use_euler != self._uses_euler:
            self._batch.expand("opt.integrator")[...] = _EULER if use_euler else _RK4
            self._uses_euler = use_euler

    def set_simplification(self, simplification: Simplification) -> None:
        """Simulate with `simplification` from the next step on. The default is the full model."""
        if simplification == self.simplification:
            return
        for field in self.simplification.compute_model_fields(self.model, self.period):
            self._batch.expand(field)[...] = attrgetter(field)(self.model)
        for field, values in simplification.compute_model_fields(self.model, self.period).items():
            self._batch.expand(field)[...] = values
        self.simplification = simplification
        self._simplified_records = {}
        self.distinct_substeps = slice(None)
        if count := simplification.substeps:
            self.distinct_substeps = -(-np.arange(count) * self._substeps // count)

    def step(self, controls: Floats) -> Mask:
        """Advance one control period.

        Args:
            controls: The commands, [num_envs, actuator count].

        Returns:
            Whether each simulation diverged, [num_envs].
        """
        for previous, view in self._previous_values:
            previous[...] = view
        self.ctrl[:, self._control_columns] = self.commands[...] = controls
        if switch := self._sensor_switch:
            switch.values[...] = switch.suspended
        self._run_substeps()
        diverged = self._batch.status != 0
        if switch:
            switch.values[...] = switch.normal
        if not self._lagged:
            self.update_derived_fields(None)
        # MuJoCo resets an unstable simulation, and only increments a warning counter.
        diverged |= self._batch.warning[:, :, 1].any(axis=1)
        diverged |= ~(np.abs(self.qvel) < MAX_JOINT_SPEED).all(axis=1)
        return np.asarray(diverged)

    def _run_substeps(self) -> None:
        count, records = self.simplification.substeps or self._substeps, self._records
        if count != self._substeps:
            if len(self._simplified_records) != len(records):
                self._simplified_records = {
                    field: samples[:, :count].copy() for field, samples in records.items()
                }
            records = self._simplified_records
        with suppress(SimulationError):
            if records:
                self._batch.rollout(count, record=list(records), out=records)
            else:
                self._batch.step(nstep=count)
        if records is not self._records:
            rows = np.arange(self._substeps) * count // self._substeps
            for field, samples in records.items():
                samples.take(rows, axis=1, out=self._records[field], mode="clip")

    def reset(self, env_indices: Indices) -> None:
        """Restore the home pose. Call `finalize_reset` after any further change to the state."""
        self._batch.reset(env_indices, stage=_NO_STAGE)
        self.qpos[env_indices] = self._home
        for samples in self._records.values():
            samples[env_indices] = 0

    def finalize_reset(self, env_indices: Indices) -> None:
        """Initialize actuators and delayed sensors at the pose, and compute the derived fields."""
        self._initializer.initialize_state(env_indices)
        self.commands[env_indices] = self.ctrl[env_indices][:, self._control_columns]
        self.update_derived_fields(env_indices)

    def state_dict(self) -> State:
        state: State = {"rows": self._batch.state.copy(), "rough": self._uses_euler}
        if simplification := msgspec.to_builtins(self.simplification):
            state["simplification"] = simplification
        return state

    def load_state_dict(self, state: State) -> None:
        """Restore the state. This wakes sleeping bodies, since the state excludes sleep."""
        self.set_integrator(state["rough"])
        self.set_simplification(msgspec.convert(state.get("simplification", {}), Simplification))
        self.reset(np.arange(self.num_envs))
        self._batch.state[...] = state["rows"]
        self.commands[...] = self.ctrl[:, self._control_columns]
        self.update_derived_fields(None)

    def update_derived_fields(self, env_indices: Indices | None) -> None:
        """Recompute the derived fields of `env_indices`, or of all environments for None."""
        for free_body in self._free_bodies.values():
            free_body.update_arrays()
        if not self._derived_fields:
            return
        # A simulation that fails here fails its next step too, and is reported there.
        with suppress(SimulationError):
            if self._batch.persistent or self._needs_dynamics:
                self._batch.forward(env_indices)
            else:
                self._compute_kinematics(env_indices)

    def _compute_kinematics(self, env_indices: Indices | None) -> None:
        """Compute the position and velocity stages, without collision detection or constraints."""
        flags = self._batch.expand("opt.disableflags")
        skipped = _CONSTRAINTS_DISABLED | (0 if self._read_sensors.any() else _SENSORS_DISABLED)
        flags[...] = self.model.opt.disableflags | skipped
        try:
            self._batch.forward(env_indices, _VELOCITY_STAGE)
        finally:
            flags[...] = self.model.opt.disableflags


def needs_persistence(model: mujoco.MjModel) -> bool:
    """Return whether each environment needs its own `MjData`, for sleep or plugin state."""
    return bool(model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP or model.nplugin)
