"""Directory names of configurations, stable across releases that add keys with defaults."""

import hashlib
import re
from typing import Any

import msgspec

from safe_agent.algorithms.registry import apply_overrides
from safe_agent.sweeps.messages import RunConfig
from safe_agent_deploy.core.config_io import Document
from safe_agent_sim.tasks.config_diff import parse_task_document, to_json_document

_VERSION_1_KEYS = {
    "task": (
        "version name description model period episode_steps physics home sites actions arena "
        "zones goals reset observations rewards constraints terminations success randomise "
        "safety training"
    ),
    "task.physics": "timestep integrator floor gravity_compensation lagged",
    "task.sites.*": "body at",
    "task.arena": "half_width objects",
    "task.arena.objects.*": (
        "count radius keepout body at height redraw_when_reached_by remove_when_reached_by"
    ),
    "task.zones.*": "low high centre radius",
    "task.goals.*": "low high labels every outside clearance",
    "task.constraints.*": "limit cost kind gamma threshold alpha",
    "task.randomise": "mass friction damping gains noise action_delay sensor_delay pushes",
    "task.randomise.pushes": "body force every duration",
    "task.safety": "fallback hard_limits max_rate plausible max_age max_silence max_faults",
    "task.safety.fallback": "kind values channel gain",
    "task.safety.hard_limits.*": "channel labels low high",
    "task.training": "algo minutes recovery settings",
    "env": "version env arguments period episode_steps constraints fallback",
    "settings": (
        "hidden activation tails gamma aim batch_size critic_lr robots round_steps "
        "warmup_rounds trial_episodes rounds_per_trial audit_episodes rounds_per_audit "
        "euler_share device bfloat16 checkpoint_seconds critic_hidden return_steps hold_steps "
        "ramp actor_lr last_lr_share target_rate average_rate reward_critics actor_delay "
        "round_updates replay_size multiplier target_noise saturation_penalty exploration_noise "
        "target_entropy gae_lambda critic_epochs starts heat_rounds initial_std final_std "
        "shaping epochs clip max_kl damping cg_iterations adjust_after adjust_updates"
    ),
    "settings.multiplier": "rule initial kp ki kd signal",
    "settings.shaping": "weight horizon",
}
"""The stored keys of each section that are hashed even at their defaults. Never extend it."""


def build_configuration_name(
    task_name: str, run_config: RunConfig, cores: int, default_overrides: Document
) -> str:
    """Return a readable prefix and a digest of everything that determines the training result.

    The digest covers the stored keys in their encoded order, and no Python identifier.
    `default_overrides` holds the settings that replace the algorithm's defaults in this sweep.
    """
    hashed = to_json_document(run_config)
    task, settings = hashed["task"], hashed["settings"]
    _remove_added_defaults(task, parse_task_document(task), "env" if "env" in task else "task")
    parsed = apply_overrides(run_config.algorithm, settings, {})
    defaults = apply_overrides(run_config.algorithm, default_overrides, {})
    _remove_added_defaults(settings, parsed, "settings", defaults)
    # `training` only contains defaults, which `run_config` already includes.
    task |= {"description": None, "training": None}
    settings["checkpoint_seconds"] = None
    hashed["cores"] = cores if run_config.minutes else None
    digest = hashlib.sha256(msgspec.json.encode(hashed)).hexdigest()
    prefix = re.sub("[^A-Za-z0-9]+", "-", task_name).strip("-")[:40]
    return f"{prefix}_{run_config.algorithm}_{digest[:10]}"


def _remove_added_defaults(document: Any, parsed: Any, section: str, defaults: Any = None) -> None:
    """Remove from `document` each key outside version 1 that has its default in `parsed`.

    `defaults` is an instance with the default values, for a schema that declares none.
    """
    if isinstance(parsed, dict):
        for key, value in parsed.items():
            _remove_added_defaults(document[key], value, f"{section}.*")
    elif isinstance(parsed, msgspec.Struct):
        always_hashed = _VERSION_1_KEYS.get(section, "").split()
        for field in msgspec.structs.fields(parsed):
            key, value = field.encode_name, getattr(parsed, field.name)
            factory = field.default_factory
            default = field.default if factory is msgspec.NODEFAULT else factory()
            default = getattr(defaults, field.name, default)
            if key not in always_hashed and value == default:
                document.pop(key, None)
            elif key in document:
                _remove_added_defaults(
                    document[key], value, f"{section}.{key}", defaults and default
                )
