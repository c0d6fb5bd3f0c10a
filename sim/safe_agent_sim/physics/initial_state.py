"""The controls, activations and history buffers that match the pose in which an episode starts.

MuJoCo resets all three to zero, which pulls a filtered or delayed servo toward position zero.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

from safe_agent_deploy.core.arrays import Floats, Indices
from safe_agent_sim.model.control_laws import classify_actuator, read_pid_plugin_config
from safe_agent_sim.model.transmissions import get_actuated_joint, get_gear

_Dynamics = mujoco.mjtDyn
_FILTERS = [int(_Dynamics.mjDYN_FILTER), int(_Dynamics.mjDYN_FILTEREXACT)]
_SLEW_PARAMETERS = {int(_Dynamics.mjDYN_PID): 1, int(_Dynamics.mjDYN_DCMOTOR): 7}
"""The index of `slewmax` in `dynprm`. If it is set, the first activation is the setpoint."""
_QUATERNION_SIZE = 4
_MARKER_OFFSET = 1e15
"""Beyond the magnitude of any timestamp in a history buffer."""


class StateInitializer:
    """Puts every actuator and sensor in the steady state of having held the current pose.

    Integral terms, motor currents, temperature rises and bristle deflections stay at zero.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._model = model = batch.model
        self._qpos, self._ctrl, self._act = batch.qpos, batch.ctrl, batch.act
        self._history = batch.history
        self._lengths: Floats | None = None
        """Bound only if a servo's length is not proportional to one joint position."""
        self._control_limits = np.tile([-np.inf, np.inf], (model.nu, 1))
        if not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL:
            is_limited = model.actuator_ctrllimited.astype(bool)
            self._control_limits[is_limited] = model.actuator_ctrlrange[is_limited]
        self._initializers = [
            initializer
            for actuator in range(model.nactuator)
            for initializer in self._build_initializers(actuator)
        ]
        self._control_history, self._sensor_history = _map_history(model)

    def initialize_state(self, env_indices: Indices) -> None:
        """Set `ctrl`, `act` and `history` of `env_indices` from their current `qpos`."""
        if self._lengths is not None:
            self._compute_stage(env_indices, mujoco.mjtStage.mjSTAGE_POS)
        for initialize in self._initializers:
            initialize(env_indices)
        rows = env_indices[:, None]
        columns, sources = self._control_history
        if columns.size:
            self._history[rows, columns] = self._ctrl[rows, sources]
        columns, sources = self._sensor_history
        if columns.size:
            # Without its delay and its interval, a sensor reads the current state.
            delays, intervals = map(self._batch.expand, ["sensor_delay", "sensor_interval"])
            readings = self._batch.bind("sensordata")
            delays[env_indices] = intervals[env_indices] = 0
            self._compute_stage(env_indices, mujoco.mjtStage.mjSTAGE_ACC)
            delays[env_indices] = self._model.sensor_delay
            intervals[env_indices] = self._model.sensor_interval
            self._history[rows, columns] = readings[rows, sources]

    def _compute_stage(self, env_indices: Indices, stage: mujoco.mjtStage) -> None:
        # A simulation that fails here fails its next step too, and is reported there.
        with suppress(SimulationError):
            self._batch.forward(env_indices, int(stage))

    def _build_initializers(self, actuator: int) -> list[Callable[[Indices], None]]:
        model, law = self._model, classify_actuator(self._model, actuator)
        dynamics, control = int(model.actuator_dyntype[actuator]), model.actuator_ctrladr[actuator]
        first_act = int(model.actuator_actadr[actuator])
        last_act = first_act + int(model.actuator_actnum[actuator]) - 1
        if model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_SO3:
            self._lengths = self._batch.bind("actuator_length")
            return [partial(self._hold_orientation, actuator, self._lengths)]

        initializers: list[Callable[[Indices], None]] = []
        is_integrator = dynamics == _Dynamics.mjDYN_INTEGRATOR
        if law.kind == "position" or (is_integrator and law.kind == "velocity"):
            get_length = self._build_length_getter(actuator)
            if is_integrator and model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE:
                law = law._replace(offset=float(model.actuator_biasprm[actuator, 0]))

            def hold_length(env_indices: Indices) -> None:
                setpoint = law.compute_holding_control(get_length(env_indices))
                if is_integrator:
                    self._act[env_indices, last_act] = self._clip_activation(actuator, setpoint)
                else:
                    self._ctrl[env_indices, control] = setpoint

            initializers.append(hold_length)

        # The activations whose steady state is the setpoint.
        tracking_acts = [last_act] if dynamics in (*_FILTERS, int(_Dynamics.mjDYN_MUSCLE)) else []
        slew_parameter = _SLEW_PARAMETERS.get(dynamics)
        if slew_parameter is not None and model.actuator_dynprm[actuator, slew_parameter] > 0:
            tracking_acts.append(first_act)
        if (plugin := read_pid_plugin_config(model, actuator)) and plugin.slewmax is not None:
            tracking_acts.append(last_act if dynamics == _Dynamics.mjDYN_NONE else last_act - 1)

        def copy_setpoint(env_indices: Indices) -> None:
            if is_integrator:
                setpoint = self._act[env_indices, last_act]
            else:
                setpoint = np.clip(self._ctrl[env_indices, control], *self._control_limits[control])
            if dynamics == _Dynamics.mjDYN_MUSCLE:
                setpoint = np.clip(setpoint, 0, 1)
            setpoint = self._clip_activation(actuator, setpoint)
            self._act[env_indices[:, None], tracking_acts] = setpoint[:, None]

        if tracking_acts and model.actuator_ctrlnum[actuator]:
            initializers.append(copy_setpoint)
        return initializers

    def _build_length_getter(self, actuator: int) -> Callable[[Indices], Floats]:
        model = self._model
        if (joint := get_actuated_joint(model, actuator)) is not None:
            gear, positions = get_gear(model, actuator), self._qpos[:, model.jnt_qposadr[joint]]
            return lambda env_indices: gear * positions[env_indices]
        self._lengths = self._batch.bind("actuator_length")
        lengths = self._lengths[:, model.actuator_outadr[actuator]]
        return lambda env_indices: lengths[env_indices]

    def _hold_orientation(self, actuator: int, lengths: Floats, env_indices: Indices) -> None:
        """The length of an orientation servo is a rotation vector."""
        model, rows = self._model, env_indices[:, None]
        setpoint = lengths[rows, model.actuator_outadr[actuator] + np.arange(3)]
        if model.actuator_ctrlnum[actuator] == _QUATERNION_SIZE:
            half_angle = np.linalg.norm(setpoint, axis=1, keepdims=True) / 2
            setpoint = np.hstack([np.cos(half_angle), setpoint * np.sinc(half_angle / np.pi) / 2])
        offsets = np.arange(setpoint.shape[1])
        if model.actuator_actnum[actuator]:
            self._act[rows, model.actuator_actadr[actuator] + offsets] = setpoint
        if model.actuator_dyntype[actuator] != _Dynamics.mjDYN_INTEGRATOR:
            self._ctrl[rows, model.actuator_ctrladr[actuator] + offsets] = setpoint

    def _clip_activation(self, actuator: int, values: Floats) -> Floats:
        if not self._model.actuator_actlimited[actuator]:
            return values
        return np.asarray(np.clip(values, *self._model.actuator_actrange[actuator]))


def _map_history(model: mujoco.MjModel) -> tuple[Indices, Indices]:
    """For `ctrl` and for `sensordata`, [2, n]: the columns of `history`, and the source of each.

    The buffers' layout is private to MuJoCo, so this locates markers written through its API.
    """
    if not model.nhistory:
        return np.zeros((2, 0), np.intp), np.zeros((2, 0), np.intp)
    data = mujoco.MjData(model)

    def locate_samples(
        write: Callable[[int, Floats], None], counts: Indices, addresses: Indices, sizes: Indices
    ) -> Indices:
        for index in np.flatnonzero(counts).tolist():
            markers = -_MARKER_OFFSET - (addresses[index] + np.arange(sizes[index]))
            write(index, np.tile(markers, (counts[index], 1)))
        columns = np.flatnonzero(data.history <= -_MARKER_OFFSET)
        sources = (-data.history[columns] - _MARKER_OFFSET).astype(np.intp)
        data.history[columns] = 0
        return np.array([columns, sources])

    return (
        locate_samples(
            lambda index, values: mujoco.mj_initCtrlHistory(model, data, index, None, values),
            model.actuator_history[:, 0],
            model.actuator_ctrladr,
            model.actuator_ctrlnum,
        ),
        locate_samples(
            lambda index, values: mujoco.mj_initSensorHistory(model, data, index, None, values, 0),
            model.sensor_history[:, 0],
            model.sensor_adr,
            model.sensor_dim,
        ),
    )
