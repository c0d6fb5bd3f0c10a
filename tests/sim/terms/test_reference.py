"""The manual's pages on tasks agree with the code."""

import inspect
import re

import pytest

from safe_agent_deploy.core.config_io import flatten_document, parse_assignments
from safe_agent_sim.checks.task_check import check_task
from safe_agent_sim.common.term_loader import get_term_factories
from safe_agent_sim.envs.term_manager import TERM_MODULES
from safe_agent_sim.model.builder import ACTION_MODULES
from safe_agent_sim.model.task import load_task
from safe_agent_sim.terms import metrics, terminations
from support.helpers import DATA

DOCS = DATA.parents[1] / "docs"
MODULES = TERM_MODULES | {
    "action": ACTION_MODULES,
    "condition": [terminations],
    "metric": [metrics],
}


def read_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("kind", MODULES)
def test_every_term_is_listed_with_its_keys(kind):
    page = (DOCS / "terms.md").read_text("utf-8")
    section = page.split(f"\n## {kind.title()}s\n")[1].split("\n## ")[0]
    listed = {
        name: [re.findall(r"\w+", part) for part in keys.partition("[")[::2]]
        for name, keys in re.findall(r"^\| `(\w+)` \|(.*?)\|", section, re.MULTILINE)
    }
    expected = {}
    for name, function in get_term_factories(MODULES[kind]).items():
        _, *keys = inspect.signature(function).parameters.values()
        required = [key.name for key in keys if key.default is key.empty]
        expected[name] = [required, [key.name for key in keys if key.name not in required]]
    assert listed == expected


@pytest.mark.parametrize("kind", TERM_MODULES)
def test_every_term_has_a_docstring(kind):
    assert all(function.__doc__ for function in get_term_factories(TERM_MODULES[kind]).values())


def test_documented_name_patterns_apply_to_the_quadruped():
    overrides = parse_assignments([f"all={read_code_blocks('terms.md', 'yaml')[0]}"])["all"]
    robot = load_task("quadruped-velocity", overrides).robot
    assert robot.home[7:10].tolist() == [0, 0.9, -1.8]
    assert [actuator.gain for actuator in robot.actuators.values()] == [30, 30, 45] * 4


def test_documented_examples_run_together(tmp_path):
    (tmp_path / "task.yaml").write_text(read_code_blocks("tasks.md", "yaml")[0])
    (tmp_path / "mine.py").write_text(read_code_blocks("terms.md", "python")[0])
    overrides = {"episode_steps": 10}
    _, *blocks = read_code_blocks("terms.md", "yaml")
    for block in blocks + read_code_blocks("transfer.md", "yaml"):
        overrides |= flatten_document(parse_assignments([f"all={block}"])["all"])
    report = check_task(tmp_path / "task.yaml", overrides)
    assert (
        report.warnings == [] and report.spec.privileged and report.rollout.nonzero_cost_counts[1]
    )
