import pytest

from safe_agent_deploy import UserError
from safe_agent_sim.model.task import load_task
from safe_agent_sim.templates.task_template import generate_task_file
from support.helpers import DATA

LEG = """<body pos="{x} {y} 0"><joint name="roll{index}" axis="1 0 0" range="-40 40"/>
  <joint name="hip{index}" axis="0 1 0" range="-60 120"/>
  <geom type="capsule" fromto="0 0 0 0 0 -0.1" size="0.01" mass="0.15"/>
  <body name="shank{index}" pos="0 0 -0.1"><joint name="knee{index}" axis="0 1 0" range="-150 -20"/>
    <geom type="capsule" fromto="0 0 0 0 0 -0.08" size="0.006" mass="0.05"/>
    <geom name="foot{index}" pos="0 0 -0.1" size="0.012" mass="0.02"/>
</body></body>"""
HIPS = [(0.12, 0.08), (0.12, -0.08), (-0.12, 0.08), (-0.12, -0.08)]


def test_terrain_is_scaled_to_leg_length(tmp_path):
    legs = "".join(LEG.format(x=x, y=y, index=index) for index, (x, y) in enumerate(HIPS))
    (tmp_path / "robot.xml").write_text(
        f"""<mujoco><default><joint armature="0.002"/></default><worldbody>
          <body name="trunk" pos="0 0 0.3"><freejoint/>
            <geom type="box" size="0.12 0.05 0.02" mass="2"/>{legs}
        </body></worldbody></mujoco>"""
    )
    draft = generate_task_file(tmp_path / "robot.xml", tmp_path / "task.yaml", terrain=True)
    config = load_task(draft.path).config
    assert config.terrain.bumps == pytest.approx(0.05 * 0.2 / 0.38, rel=0.15)
    assert config.terrain.slope == [0, 10] and config.symmetry
    assert "height_scan" in [channel.name for channel in draft.report.spec.privileged]
    assert not draft.problems and not draft.report.warnings


def test_terrain_requires_legs(tmp_path):
    with pytest.raises(UserError, match="--terrain requires a robot with a free base"):
        generate_task_file(DATA / "arm.xml", tmp_path / "task.yaml", terrain=True)
    assert not (tmp_path / "task.yaml").exists()
