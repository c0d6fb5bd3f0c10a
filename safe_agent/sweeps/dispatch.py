"""Submitting runs as Ray tasks, and collecting their replies in order of completion."""

from collections.abc import Callable, Iterator
from typing import Any

import ray

from safe_agent.sweeps.messages import RunFailed, encode
from safe_agent.sweeps.planning import SweepRun
from safe_agent.sweeps.worker import encode_job, execute_job
from safe_agent_deploy.core.errors import UserError

MAX_RETRIES = 3
_POLL_INTERVAL_SECONDS = 5


def dispatch_runs(
    runs: list[SweepRun], is_local: bool, log: Callable[[str], None]
) -> Iterator[tuple[SweepRun, object]]:
    """Yield each run with its encoded reply. Ray retries a run whose worker or node is lost.

    Args:
        runs: The runs to submit.
        is_local: Whether Ray is private to this machine, so that missing resources are an error.
        log: Called with each status message.
    """
    if is_local and (missing := _find_missing_resources(runs)):
        raise UserError(f"this machine lacks {missing} for a run; change `cores` or `device`")
    # One process per run, so that no run inherits another's threads or memory.
    task = ray.remote(max_calls=1, max_retries=MAX_RETRIES)(execute_job)
    file_refs = {files: ray.put(files) for files in {run.configuration.files for run in runs}}
    pending: dict[Any, SweepRun] = {}
    for run in runs:
        sized_task = task.options(num_cpus=run.configuration.cores, num_gpus=run.configuration.gpus)
        pending[sized_task.remote(encode_job(run), file_refs[run.configuration.files])] = run
    last_missing = None
    while pending:
        # A cluster may scale up or recover a node, so the runs stay pending.
        if (missing := _find_missing_resources(list(pending.values()))) and missing != last_missing:
            log(f"Waiting for a node with {missing}; the cluster has none now")
        last_missing = missing
        ready, _ = ray.wait(list(pending), timeout=_POLL_INTERVAL_SECONDS)
        for object_ref in ready:
            yield pending.pop(object_ref), _fetch_reply(object_ref)


def _fetch_reply(object_ref: Any) -> object:
    try:
        return ray.get(object_ref)
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError):
        return encode(RunFailed(f"its worker was lost {MAX_RETRIES + 1} times"))
    except ray.exceptions.RayError as error:
        last_line = str(error).strip().rpartition("\n")[2]
        return encode(RunFailed(f"Ray reports {type(error).__name__}: {last_line}"))


def _find_missing_resources(runs: list[SweepRun]) -> str | None:
    all_nodes = ray.nodes()  # type: ignore[no-untyped-call]
    nodes = [node["Resources"] for node in all_nodes if node["Alive"]]
    for cores, gpus in sorted({(run.configuration.cores, run.configuration.gpus) for run in runs}):
        if not any(node.get("CPU", 0) >= cores and node.get("GPU", 0) >= gpus for node in nodes):
            return f"{cores} core{'s' * (cores > 1)}" + " and a GPU" * gpus
    return None
