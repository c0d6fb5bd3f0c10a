"""One run on a Ray worker: unpack the task, train, evaluate, and return the run directory."""

from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from safe_agent.common.seeding import SeedPurpose, derive_seed
from safe_agent.models.networks import use_single_thread
from safe_agent.sweeps import messages
from safe_agent.sweeps.cpu_affinity import pin_cores
from safe_agent.sweeps.messages import Files, RunFailed, RunFinished, RunScore, SweepJob
from safe_agent.sweeps.planning import SweepRun
from safe_agent.training.run_directory import RunDirectory
from safe_agent.training.train import train
from safe_agent.training.trainer import TrainingAbortedError
from safe_agent_deploy.core.errors import UserError
from safe_agent_deploy.core.results import Evaluation
from safe_agent_sim.envs.constraint_metrics import compute_episode_count
from safe_agent_sim.envs.episode_statistics import EpisodeStatistics, summarize_episodes
from safe_agent_sim.tasks.env_factory import EnvFactory, TaskName, load_env_factory

_NO_CHECKPOINT_SECONDS = 1e9


def encode_job(run: SweepRun) -> bytes:
    """Encode the `SweepJob` for `run`, with the driver's library versions."""
    versions = {library: version(library) for library in ("safe-agent", "mujoco")}
    return messages.encode(
        SweepJob(run.configuration.run_config, run.seed, run.configuration.cores, versions)
    )


def execute_job(job: bytes, files: bytes) -> bytes:
    """Run an encoded job, and return an encoded `RunFinished` or `RunFailed`.

    Errors are returned rather than raised, because Ray would pickle the exception.
    """
    with TemporaryDirectory(prefix="safe-agent-run-") as temporary:
        try:
            directory = Path(temporary, "work")
            messages.write_files(messages.decode(files, Files), directory)
            return messages.encode(_train_and_evaluate(messages.decode(job, SweepJob), directory))
        except KeyboardInterrupt:
            # Training raises this on SIGTERM. Ray would treat it as a cancellation, and not retry.
            raise SystemExit(1) from None
        except TrainingAbortedError as error:
            # The full message advises resuming from a checkpoint that is deleted with `temporary`.
            reason = error.reason
        except UserError as error:
            reason = str(error)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        return messages.encode(RunFailed(reason.replace(f"{directory}/", "")))


def _train_and_evaluate(job: SweepJob, directory: Path) -> RunFinished:
    for library, expected in job.versions.items():
        if (actual := version(library)) != expected:
            raise UserError(f"a worker has {library} {actual}, and the driver {expected}")
    run_config, run_directory = job.run_config, directory / "run"
    task: TaskName
    if "env" in run_config.task:
        task_overrides = dict(run_config.task)
        task = task_overrides.pop("env")
    else:
        task, task_overrides = directory / "task.yaml", {}
        (directory / "task.yaml").write_bytes(msgspec.json.encode(run_config.task))
    with pin_cores(job.cores):
        result = train(
            task,
            run_directory,
            algo=run_config.algorithm,
            seed=job.seed,
            minutes=run_config.minutes,
            steps=run_config.steps,
            # A lost run restarts from scratch, so periodic checkpoints would only cost time.
            overrides=task_overrides
            | run_config.settings
            | {"checkpoint_seconds": _NO_CHECKPOINT_SECONDS},
            quiet=True,
        )
        evaluation = _evaluate_best_checkpoint(
            RunDirectory(run_directory), load_env_factory(task, task_overrides), job
        )
    (run_directory / "checkpoint.npz").unlink()
    score = RunScore(steps=result.steps, seconds=result.seconds, evaluation=evaluation)
    return RunFinished(score, messages.read_files(run_directory))


def _evaluate_best_checkpoint(
    run_directory: RunDirectory, env_factory: EnvFactory, job: SweepJob
) -> Evaluation:
    """Evaluate on new episodes, because the validation result has selection bias."""
    episodes = compute_episode_count(env_factory.spec, minimum=100, tail_count=20, maximum=2000)
    seed = derive_seed(job.seed, SeedPurpose.EVALUATE)
    env = env_factory.enable_metrics().create_env(episodes, seed, job.cores)
    with use_single_thread():
        return summarize_episodes(
            [EpisodeStatistics(env).run(run_directory.load_best().snapshot.policy.act)]
        )
