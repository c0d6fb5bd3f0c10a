"""A term that would always be zero either reads true values or is rejected."""

from itertools import combinations

import mujoco
import numpy as np
import pytest

from safe_agent_deploy.core.errors import UserError
from support.physics_models import build_mjcf, build_mjcf_env, copy_to_mj_data

# Every geom overlaps every other, so that only a filter prevents a contact.
BODIES = """
<geom name="floor" type="plane" size="0 0 1"/>
<body mocap="true"><geom name="mocap" size="0.5" pos="0.1 0 0"/>
  <body><joint type="slide"/><geom name="mocap_child" size="0.5" pos="0 0.1 0.1"/></body>
</body>
<body name="base" pos="0.05 0.05 0.2"><freejoint/><geom name="base_geom" size="0.5"/>
  <body name="welded" pos="0.1 0 0.02"><geom name="welded_geom" size="0.5"/>
    <body name="child" pos="0 0.1 0.03"><joint type="slide"/><geom name="child_geom" size="0.5"/>
      <body name="grandchild" pos="0 0 0.1"><joint type="slide"/>
        <geom name="grandchild_geom" size="0.5"/>
        <geom name="visual" size="0.5" pos="0.1 0 0" contype="0" conaffinity="0"/>
        <body name="empty"/>
      </body>
    </body>
  </body>
</body>"""
GEOMS = [
    "floor",
    "mocap",
    "mocap_child",
    "base_geom",
    "welded_geom",
    "child_geom",
    "grandchild_geom",
    "visual",
]
EXCLUDE = '<exclude body1="grandchild" body2="base"/>'
PAIRS = "".join(
    f'<pair geom1="{first}" geom2="{second}"/>'
    for first, second in [
        ("visual", "floor"),
        ("child_geom", "base_geom"),
        ("base_geom", "grandchild_geom"),
        ("base_geom", "welded_geom"),
        ("mocap", "floor"),
    ]
)


@pytest.mark.parametrize(
    ("contact", "flags"),
    [
        ("", ""),
        (EXCLUDE, 'filterparent="disable"'),
        (EXCLUDE + PAIRS, ""),
        (PAIRS, 'contact="disable"'),
        (PAIRS, 'constraint="disable"'),
    ],
    ids=["default", "exclude", "pairs", "no contacts", "no constraints"],
)
def test_contact_term_is_accepted_only_if_mujoco_collides_geoms(tmp_path, contact, flags):
    mjcf = build_mjcf(BODIES, f"<contact>{contact}</contact>", flags=flags)
    data = mujoco.MjData(mujoco.MjModel.from_xml_string(mjcf))
    mujoco.mj_forward(data.model, data)
    expected = {
        frozenset(data.model.geom(geom).name for geom in contact.geom)
        for contact in data.contact
        if contact.efc_address >= 0
    }
    accepted = set()
    for first, second in combinations(GEOMS, 2):
        cost = {"term": "contact", "parts": [first], "against": [second]}
        try:
            build_mjcf_env(tmp_path, mjcf, 1, cost)
        except UserError as error:
            assert "can never collide" in str(error)
        else:
            accepted.add(frozenset([first, second]))
    assert accepted == expected


@pytest.mark.parametrize(
    ("parts", "against", "message"),
    [
        (["base", "visual"], [], "`parts`: 'visual' can never collide with anything: .*contype"),
        (["base"], ["floor", "visual"], "`against`: 'visual' .* with base: contype"),
        (["empty"], ["floor"], "no geom of its own"),
        (["base"], ["child"], "parent and child"),
        (["base"], ["welded"], "one rigid body"),
        (["base"], ["grandchild"], "<exclude>"),
        (["mocap"], ["floor"], "neither can move"),
    ],
)
def test_error_names_part_and_filter(tmp_path, parts, against, message):
    mjcf = build_mjcf(BODIES, f"<contact>{EXCLUDE}</contact>")
    termination = {"term": "contact_force", "parts": parts, "against": against}
    with pytest.raises(UserError, match=f"terminations.touch.*{message}"):
        build_mjcf_env(tmp_path, mjcf, terminations={"touch": termination})


def test_self_collision_list_with_adjacent_bodies_is_accepted(tmp_path):
    names = ["base", "welded", "grandchild"]
    cost = {"term": "contact", "parts": names, "against": names}
    env = build_mjcf_env(tmp_path, build_mjcf(BODIES), 1, cost)
    env.reset()
    assert env.step(np.zeros((1, 1))).costs[0, 0] == 1


def test_contact_with_flex_is_accepted(tmp_path):
    bodies = """
    <geom name="floor" type="plane" size="0 0 1"/>
    <flexcomp name="cloth" type="grid" dim="2" count="2 2 1" spacing="0.1 0.1 0.1" radius="0.01">
      <edge equality="true"/>
    </flexcomp>"""
    env = build_mjcf_env(tmp_path, build_mjcf(bodies), 1, {"term": "contact", "parts": ["floor"]})
    env.reset()
    assert env.step(np.zeros((1, 1))).costs[0, 0] == 1


def build_field_env(directory, field, flags=""):
    (directory / "field.py").write_text(
        "def read_field(world, *, field: str):\n"
        "    values = world.physics.derived(field)\n"
        "    return lambda: values.reshape(len(values), -1)\n"
    )
    return build_mjcf_env(
        directory,
        build_mjcf(BODIES, flags=flags),
        observations={"field": {"term": "field.py:read_field", "field": field}},
        reset={"motion": {"term": "velocity_noise", "scale": 1}},
    )


@pytest.mark.parametrize("flags", ["", 'sensor="disable"', 'sleep="enable"'])
@pytest.mark.parametrize(
    "field", ["cacc", "cfrc_int", "cfrc_ext", "subtree_linvel", "subtree_angmom", "energy"]
)
def test_derived_field_reads_true_values(tmp_path, field, flags):
    env = build_field_env(tmp_path, field, flags)
    observation = env.reset()
    for _ in range(2):
        for env_index in range(2):
            data = copy_to_mj_data(env, env_index)
            for function in (
                "forward",
                "rnePostConstraint",
                "subtreeVel",
                "energyPos",
                "energyVel",
            ):
                getattr(mujoco, f"mj_{function}")(data.model, data)
            expected = getattr(data, field).ravel()
            assert expected.any()
            np.testing.assert_allclose(observation[env_index], expected, rtol=1e-5, atol=1e-6)
        observation = env.step(np.ones((2, 1))).observation


@pytest.mark.parametrize(
    ("field", "message"),
    [("qfrc_inverse", "not computed"), ("qDeriv", "not computed"), ("xposs", "MjData field")],
)
def test_unavailable_field_is_rejected(tmp_path, field, message):
    with pytest.raises(UserError, match=message):
        build_field_env(tmp_path, field)
