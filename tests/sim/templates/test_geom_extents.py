"""Geom extents, against MuJoCo's distance to a plane."""

import mujoco
import numpy as np
import pytest

from safe_agent_sim.templates.geom_extents import compute_extents


@pytest.mark.parametrize(
    "shape",
    [
        *(f'type="{kind}" size="0.1 0.2 0.3"' for kind in ("sphere", "ellipsoid", "box")),
        *(f'type="{kind}" size="0.1 0.2"' for kind in ("capsule", "cylinder")),
        'type="mesh" mesh="wedge"',
    ],
)
def test_extent_equals_the_distance_to_a_plane(shape):
    model = mujoco.MjModel.from_xml_string(
        f"""<mujoco><asset><mesh name="wedge" vertex="0 0 0 0.3 0 0 0 0.2 0 0 0 0.1"/></asset>
        <worldbody><geom type="plane" size="1 1 1"/>
        <body pos="0.2 0.1 1" euler="25 -40 70"><freejoint/><geom {shape}/></body>
        </worldbody></mujoco>"""
    )
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    (extent,) = compute_extents(model, data, np.array([False, True]), np.array([[0.0, 0, -1]]))
    assert -extent == pytest.approx(mujoco.mj_geomDistance(model, data, 0, 1, 10, None), abs=1e-6)
