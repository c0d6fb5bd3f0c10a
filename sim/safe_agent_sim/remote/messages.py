"""Messages between training and a simulation server: one msgpack map per ZeroMQ frame.

A connection holds one batch of envs. Every request but `CloseRequest` gets one reply. Tags, field
names and the order of `_STEP_FIELDS` are the wire format.
"""

import json
from importlib.metadata import version
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from msgspec import Meta, field

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.config_io import Document
from safe_agent_deploy.core.spec import Spec
from safe_agent_deploy.protocol.messages import ErrorResponse
from safe_agent_sim.common.stateful import State
from safe_agent_sim.envs.step_metrics import MetricSource
from safe_agent_sim.envs.vec_env import StepResult, VecEnv
from safe_agent_sim.tasks.config_diff import find_first_change, find_task_change, to_json_document
from safe_agent_sim.tasks.env_factory import CODE_DIGEST_KEY, EnvFactory

VERSION: Literal[1] = 1
MAX_FRAME_BYTES = 64_000_000
DECODING_ERRORS = (ValueError, LookupError, TypeError, RecursionError)
"""What decoding a message, or reading its arrays, may raise."""
_DTYPES = {np.dtype(code).str: np.dtype(code) for code in "?bBhHiIqQfd"}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_NonNegativeInt = Annotated[int, Meta(ge=0)]
_STEP_FIELDS = (
    "observation",
    "reward",
    "costs",
    "terminated",
    "truncated",
    "diverged",
    "succeeded",
    "excesses",
    "harmless",
)


class EncodedArray(msgspec.Struct, array_like=True):
    """An array with its exact dtype, so that a remote run equals a local one."""

    dtype: str
    shape: Annotated[tuple[_NonNegativeInt, ...], Meta(max_length=8)]
    content: bytearray

    @classmethod
    def from_numpy(cls, values: np.ndarray) -> Self:
        return cls(_DTYPE_NAMES[values.dtype], values.shape, bytearray(values.data))

    def to_numpy(self) -> np.ndarray:
        """Return a view of `content`. Raises one of `DECODING_ERRORS`."""
        return np.frombuffer(self.content, _DTYPES[self.dtype]).reshape(self.shape)


class OpenRequest(msgspec.Struct, tag="open", omit_defaults=True):
    """Creates the connection's batch of envs, replacing any earlier one."""

    version: Literal[1]
    num_envs: Annotated[int, Meta(ge=1)] = field(name="robots")
    seed: _NonNegativeInt
    threads: _NonNegativeInt
    with_metrics: bool = field(default=False, name="metrics")


class ResetRequest(msgspec.Struct, tag="reset"):
    """Calls `VecEnv.reset`."""

    reset_mask: EncodedArray | None = field(name="which")


class StepRequest(msgspec.Struct, tag="advance"):
    """Calls `VecEnv.step`."""

    actions: EncodedArray


class SetIntegratorRequest(msgspec.Struct, tag="roughen"):
    """Calls `VecEnv.set_integrator`."""

    use_euler: bool = field(name="rough")


class SetFastPhysicsRequest(msgspec.Struct, tag="set_fast_physics"):
    """Calls `VecEnv.set_fast_physics`."""

    enabled: bool


class SetCurriculumRequest(msgspec.Struct, tag="set_curriculum"):
    """Calls `VecEnv.set_curriculum_progress`. It is sent only for a task with a terrain."""

    progress: Annotated[float, Meta(ge=0)]


class SaveStateRequest(msgspec.Struct, tag="save"):
    """Requests an `EnvSnapshot`."""


class CloseRequest(msgspec.Struct, tag="close"):
    """Frees the connection's batch."""


class EnvSnapshot(msgspec.Struct, tag="snapshot"):
    """The reply to `SaveStateRequest`. As a request, it restores the batch."""

    structure: str = field(name="outline")
    """JSON, because a random generator's state exceeds msgpack's 64-bit integers."""
    arrays: list[EncodedArray]

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Encode `state`, replacing each array with its index in `arrays`."""
        arrays: list[EncodedArray] = []

        def extract_array(values: Any) -> Any:
            if isinstance(values, np.generic):
                return values.item()
            arrays.append(EncodedArray.from_numpy(values))
            return {"$array": len(arrays) - 1}

        return cls(json.dumps(state, default=extract_array), arrays)

    def to_state(self) -> State:
        """Invert `from_state`."""

        def restore_array(part: dict[str, Any]) -> Any:
            return self.arrays[part["$array"]].to_numpy() if "$array" in part else part

        state: State = json.loads(self.structure, object_hook=restore_array)
        return state


class TaskIdentity(msgspec.Struct, tag="identity"):
    """The reply to `OpenRequest`: everything that determines a batch's behavior."""

    releases: dict[str, str]
    task: Document
    digests: dict[str, str]
    spec: Spec

    @classmethod
    def from_env_factory(cls, env_factory: EnvFactory) -> Self:
        releases = {name: version(name) for name in ("safe-agent", "mujoco", "gymnasium")}
        # Omit the model's path, which must not be disclosed to clients.
        task = to_json_document(env_factory.to_document()) | {"model": None}
        return cls(releases, task, env_factory.compute_digests(), env_factory.spec)

    def find_difference(self, remote: Self) -> str | None:
        """Describe the first difference between this identity and the server's, or return None."""
        template = "{key} is {before} here and {now} there"
        is_code_different = self.digests.get(CODE_DIGEST_KEY) != remote.digests.get(CODE_DIGEST_KEY)
        return (
            find_first_change(self.releases, remote.releases, f"the release of {template}")
            or find_task_change(self.task, remote.task, template, compare_harmless=True)
            or ("the Python code of its terms differs" if is_code_different else None)
            or ("the compiled model differs" if self.digests != remote.digests else None)
            or find_first_change({"spec": self.spec}, {"spec": remote.spec}, template)
        )


class ArraysReply(msgspec.Struct, tag="arrays"):
    """The observations after a reset, `_STEP_FIELDS` after a step, and otherwise empty.

    The last step field, `harmless`, is omitted when it is false for every env. A batch that
    measures metrics always sends it, and then `MetricSource.metric_values`.
    """

    arrays: list[EncodedArray]


EnvRequest = (
    ResetRequest
    | StepRequest
    | SetIntegratorRequest
    | SetFastPhysicsRequest
    | SetCurriculumRequest
    | SaveStateRequest
    | EnvSnapshot
)
Result = list[np.ndarray] | State
Request = OpenRequest | CloseRequest | EnvRequest
Reply = TaskIdentity | ArraysReply | EnvSnapshot | ErrorResponse

REQUEST_DECODER = msgspec.msgpack.Decoder(Request)
REPLY_DECODER = msgspec.msgpack.Decoder(Reply)


def unpack_reply(reply: ArraysReply | EnvSnapshot) -> Result:
    """Return the arrays or the state in `reply`. Raises one of `DECODING_ERRORS`."""
    if isinstance(reply, EnvSnapshot):
        return reply.to_state()
    return [array.to_numpy() for array in reply.arrays]


def encode_step(step: StepResult, metric_values: Floats | None = None) -> ArraysReply:
    """Return the reply to a `StepRequest`."""
    arrays = [getattr(step, name) for name in _STEP_FIELDS]
    if metric_values is not None:
        arrays.append(metric_values)
    elif not step.harmless.any():
        arrays.pop()
    return ArraysReply([*map(EncodedArray.from_numpy, arrays)])


def decode_step(arrays: list[np.ndarray]) -> StepResult:
    """Invert `encode_step`, given the arrays from `unpack_reply`."""
    fields = dict(zip(_STEP_FIELDS, arrays, strict=False))
    fields.setdefault("harmless", np.zeros_like(fields["terminated"]))
    return StepResult(**fields)


def open_env(env_factory: EnvFactory, request: OpenRequest, threads: int) -> VecEnv:
    """Create the batch that `request` describes, with `threads` physics threads."""
    factory = env_factory.enable_metrics() if request.with_metrics else env_factory
    return factory.create_env(request.num_envs, request.seed, threads)


def execute_request(env: VecEnv, request: EnvRequest) -> ArraysReply | EnvSnapshot:
    """Call the method of `env` that `request` stands for, and return the reply."""
    match request:
        case StepRequest(actions):
            step = env.step(actions.to_numpy())
            if isinstance(env, MetricSource) and env.metric_names:
                return encode_step(step, env.metric_values)
            return encode_step(step)
        case ResetRequest(reset_mask):
            observations = env.reset(reset_mask.to_numpy() if reset_mask else None)
            return ArraysReply([EncodedArray.from_numpy(observations)])
        case SetIntegratorRequest(use_euler):
            env.set_integrator(use_euler)
            return ArraysReply([])
        case SetFastPhysicsRequest(enabled):
            env.set_fast_physics(enabled)
            return ArraysReply([])
        case SetCurriculumRequest(progress):
            env.set_curriculum_progress(progress)
            return ArraysReply([])
        case SaveStateRequest():
            return EnvSnapshot.from_state(env.state_dict())
        case EnvSnapshot():
            env.load_state_dict(request.to_state())
            return ArraysReply([])
