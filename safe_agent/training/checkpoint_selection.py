"""Selection of the best checkpoint whose deterministic policy satisfies every constraint.

The latest policy gets a short *evaluation*. The maximum of many noisy evaluations is biased upward,
so a candidate must then pass a *validation* on new episodes, and only validations are compared.
A candidate that lacks only the margin gets further validations, whose episodes are pooled.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from safe_agent.common.config import Settings
from safe_agent.evaluation.fallback_baseline import FallbackBaseline
from safe_agent.models.networks import Policy
from safe_agent.training.checkpoint_scores import (
    FEASIBLE,
    CheckpointScore,
    compute_checkpoint_score,
    is_clearly_better,
    is_undecided,
)
from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.results import Evaluation
from safe_agent_deploy.core.spec import Spec
from safe_agent_sim.common.stateful import State
from safe_agent_sim.envs.constraint_metrics import compute_episode_count
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes
from safe_agent_sim.envs.step_metrics import MetricSource
from safe_agent_sim.envs.vec_env import VecEnv

_MAX_CANDIDATES = 3
_MAX_POOLED_VALIDATIONS = 6
"""The most validations that are pooled to decide whether a checkpoint has the margin."""
_MAX_REFINED_VALIDATIONS = 50
"""Bounds the episodes that `start_refinement` stores for one checkpoint."""

_Rank = tuple[bool, CheckpointScore]
PolicyFactory = Callable[[], Policy]
"""Creates an untrained policy to load stored weights into."""


class PolicySnapshot(NamedTuple):
    """A frozen deterministic policy, with the step count and multipliers [K] when it was taken."""

    policy: Policy
    steps: int
    multipliers: Floats

    def state_dict(self) -> State:
        weights = self.policy.state_dict()
        return {"policy": weights, "steps": self.steps, "multipliers": self.multipliers}

    @classmethod
    def from_state(cls, state: State, policy: Policy) -> "PolicySnapshot":
        """Restore a snapshot, loading its weights into `policy`."""
        policy.load_state_dict(state["policy"])
        return cls(policy, state["steps"], state["multipliers"])


class CheckpointCandidate(NamedTuple):
    """A snapshot and its latest evaluation or validation."""

    snapshot: PolicySnapshot
    result: Evaluation

    def state_dict(self) -> State:
        return self.snapshot.state_dict() | {"result": msgspec.to_builtins(self.result)}

    @classmethod
    def from_state(cls, state: State, policy: Policy) -> "CheckpointCandidate":
        """Restore a candidate, loading its weights into `policy`."""
        result = msgspec.convert(state["result"], Evaluation)
        return cls(PolicySnapshot.from_state(state, policy), result)


class IncrementalEvaluator:
    """Runs one episode in each environment, spread over `slice_count` slices of `slice_steps`."""

    def __init__(self, env: VecEnv, slice_count: int, create_policy: PolicyFactory) -> None:
        self.env = env
        self.metric_names = env.metric_names if isinstance(env, MetricSource) else ()
        self.slice_count = slice_count
        self.slice_steps = math.ceil(env.spec.episode_steps / slice_count)
        self._create_policy = create_policy
        self._active: tuple[PolicySnapshot, EpisodeStatistics] | None = None

    @property
    def is_active(self) -> bool:
        return self._active is not None

    @property
    def remaining_fraction(self) -> float:
        """The largest fraction of the active episodes' steps that remains, or 0 if inactive."""
        if self._active is None:
            return 0.0
        return 1 - int(self._active[1].steps.max()) / self.env.spec.episode_steps

    def start_episodes(self, snapshot: PolicySnapshot) -> None:
        """Reset `env` and start evaluating `snapshot`, discarding any active evaluation."""
        self._active = snapshot, EpisodeStatistics(self.env)

    def run_steps(self, steps: int) -> tuple[PolicySnapshot, EpisodeStatistics] | None:
        """Run at most `steps` steps, and return the snapshot and its episodes if all have ended."""
        if self._active is None:
            return None
        snapshot, episodes = self._active
        if not episodes.run(snapshot.policy.act, steps).finished:
            return None
        self._active = None
        return snapshot, episodes

    def load_episodes(self, state: State) -> EpisodeStatistics:
        """Restore episodes of `env`. This resets it, so load its own state afterward."""
        episodes = EpisodeStatistics(self.env)
        episodes.load_state_dict(state)
        return episodes

    def state_dict(self) -> State:
        active = [part.state_dict() for part in self._active or ()]
        return {"running": active, "simulator": self.env.state_dict()}

    def load_state_dict(self, state: State) -> None:
        if state["running"]:
            snapshot_state, episodes_state = state["running"]
            snapshot = PolicySnapshot.from_state(snapshot_state, self._create_policy())
            self._active = snapshot, self.load_episodes(episodes_state)
        self.env.load_state_dict(state["simulator"])


def count_evaluation_episodes(spec: Spec, settings: Settings) -> int:
    """Return the episodes per evaluation, increased for constraints on rare events."""
    return compute_episode_count(spec, settings.evaluation_episodes, tail_count=2, maximum=128)


def count_validation_episodes(spec: Spec, settings: Settings) -> int:
    """Return the episodes per validation, increased for constraints on rare events."""
    return compute_episode_count(spec, settings.validation_episodes, tail_count=15, maximum=512)


class _ValidatedCheckpoint(NamedTuple):
    """A candidate whose result pools the episodes of `batches`.

    `batches` is empty for a checkpoint of an earlier release, which stored only the result.
    """

    candidate: CheckpointCandidate
    batches: list[EpisodeStatistics]


class CheckpointSelector:
    """Validates the highest-scoring candidates one at a time, and holds the `best`.

    Attributes:
        fallback: If set, a feasible checkpoint that does better than it outranks all that do not.
    """

    def __init__(self, env: VecEnv, slice_count: int, create_policy: PolicyFactory) -> None:
        self.validator = IncrementalEvaluator(env, slice_count, create_policy)
        self.fallback: FallbackBaseline | None = None
        self._create_policy = create_policy
        self._candidates: list[CheckpointCandidate] = []
        self._validated: list[_ValidatedCheckpoint] = []
        """In descending order of score."""
        self._pooled_index: int | None = None
        """The entry of `_validated` that the active validation extends, if any."""

    @property
    def best(self) -> CheckpointCandidate | None:
        return self._validated[0].candidate if self._validated else None

    @property
    def has_candidates(self) -> bool:
        """Whether a candidate awaits its first validation."""
        return bool(self._candidates)

    @property
    def contender(self) -> CheckpointCandidate | None:
        """The checkpoint with a clearly higher return than `best`, and undecided feasibility."""
        index = self._find_contender()
        return None if index is None else self._validated[index].candidate

    def add_candidate(self, candidate: CheckpointCandidate) -> None:
        """Queue `candidate` for validation, if its score is among the highest."""
        self._candidates.insert(0, candidate)
        self._prune_candidates()

    def start_validation(self) -> bool:
        """Replace any active validation with the one most likely to change `best`, if any can."""
        index = self._find_contender()
        if self._candidates and (
            index is None or is_clearly_better(self._candidates[0].result, self._get_result(index))
        ):
            self._start_episodes(self._candidates.pop(0).snapshot, None)
        elif index is not None:
            self._start_episodes(self._validated[index].candidate.snapshot, index)
        elif (
            (best := self.best)
            and self._compute_score(best.result)[0] == FEASIBLE
            and self._is_undecided(best.result)
        ):
            self._start_episodes(best.snapshot, 0)
        else:
            return False
        return True

    def start_refinement(self) -> bool:
        """Pool more episodes for `best`, or for a runner-up that is close to it and has fewer."""
        if not self._validated:
            return False
        ranks = map(self._rank_validated, self._validated)
        levels = [(is_useful, score[0]) for is_useful, score in ranks]
        indices = [
            index
            for index, level in enumerate(levels)
            if level == levels[0]
            and not is_clearly_better(self._get_result(0), self._get_result(index))
        ]
        index = min(indices, key=lambda index: self._get_result(index).episodes)
        if len(self._validated[index].batches) >= _MAX_REFINED_VALIDATIONS:
            return False
        self._start_episodes(self._validated[index].candidate.snapshot, index)
        return True

    def continue_validation(self, steps: int) -> None:
        """Advance the active validation by at most `steps` steps, and update `best` if it ends."""
        if not (finished := self.validator.run_steps(steps)):
            return
        snapshot, batches = finished[0], [finished[1]]
        if self._pooled_index is not None:
            batches = self._validated.pop(self._pooled_index).batches + batches
            self._pooled_index = None
        candidate = CheckpointCandidate(snapshot, summarize_episodes(batches))
        self._validated.append(_ValidatedCheckpoint(candidate, batches))
        self._prune_validated()
        self._prune_candidates()

    def state_dict(self) -> State:
        return {
            "validated": [
                candidate.state_dict() | {"batches": [batch.state_dict() for batch in batches]}
                for candidate, batches in self._validated
            ],
            "pooled_index": self._pooled_index,
            "shortlist": [candidate.state_dict() for candidate in self._candidates],
            "audits": self.validator.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        # Checkpoints of earlier releases hold only `best`.
        entries = state["validated"] if "validated" in state else filter(None, [state["best"]])
        self._validated = [
            _ValidatedCheckpoint(
                self._load_candidate(entry),
                [*map(self.validator.load_episodes, entry.get("batches", []))],
            )
            for entry in entries
        ]
        self._pooled_index = state.get("pooled_index")
        if self._pooled_index not in (None, *range(len(self._validated))):
            raise ValueError(f"pooled_index {self._pooled_index} is out of range")
        self._candidates = [*map(self._load_candidate, state["shortlist"])]
        self.validator.load_state_dict(state["audits"])

    def _load_candidate(self, state: State) -> CheckpointCandidate:
        return CheckpointCandidate.from_state(state, self._create_policy())

    def _get_result(self, index: int) -> Evaluation:
        return self._validated[index].candidate.result

    def _start_episodes(self, snapshot: PolicySnapshot, pooled_index: int | None) -> None:
        self._pooled_index = pooled_index
        self.validator.start_episodes(snapshot)

    def _compute_score(self, result: Evaluation) -> CheckpointScore:
        env = self.validator.env
        return compute_checkpoint_score(result, env.num_envs, env.spec.episode_steps)

    def _is_useful(self, result: Evaluation) -> bool:
        """Return whether `result` is feasible, and better than the fallback's."""
        has_shortfall = self.fallback and self.fallback.find_shortfall(result)
        return not (has_shortfall or result.list_failures())

    def _rank_validated(self, entry: _ValidatedCheckpoint) -> _Rank:
        result = entry.candidate.result
        return self._is_useful(result), self._compute_score(result)

    def _rank_candidate(self, candidate: CheckpointCandidate) -> _Rank:
        """An evaluation may be too short to show a gain, so exceeding a useful `best` counts."""
        result, best = candidate.result, self.best
        exceeds_useful_best = (
            best is not None
            and self._is_useful(best.result)
            and result.return_.mean > best.result.return_.mean
            and not result.list_failures()
        )
        return exceeds_useful_best or self._is_useful(result), self._compute_score(result)

    def _is_undecided(self, result: Evaluation) -> bool:
        max_episodes = _MAX_POOLED_VALIDATIONS * self.validator.env.num_envs
        has_shortfall = self.fallback and self.fallback.find_shortfall(result)
        return not has_shortfall and is_undecided(result, max_episodes)

    def _is_contender(self, candidate: CheckpointCandidate) -> bool:
        """Return whether only its undecided feasibility ranks `candidate` below `best`."""
        best, result = self.best, candidate.result
        return bool(best and is_clearly_better(result, best.result) and self._is_undecided(result))

    def _find_contender(self) -> int | None:
        entries = enumerate(self._validated)
        return next(
            (index for index, entry in entries if self._is_contender(entry.candidate)), None
        )

    def _prune_validated(self) -> None:
        """Keep the best, a runner-up to replace it if pooling demotes it, and two contenders."""
        self._validated.sort(key=self._rank_validated, reverse=True)
        contenders = [entry for entry in self._validated[2:] if self._is_contender(entry.candidate)]
        self._validated[2:] = contenders[:2]

    def _prune_candidates(self) -> None:
        ranked = sorted(self._candidates, key=self._rank_candidate, reverse=True)
        self._candidates = [*filter(self._can_exceed_best, ranked)][:_MAX_CANDIDATES]

    def _can_exceed_best(self, candidate: CheckpointCandidate) -> bool:
        if not self.best or self._is_contender(candidate):
            return True
        return self._rank_candidate(candidate) > self._rank_validated(self._validated[0])
