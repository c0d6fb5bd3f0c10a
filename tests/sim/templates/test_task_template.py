import re
from pathlib import Path
from xml.sax.saxutils import quoteattr

import gymnasium
import numpy as np
import pytest

from safe_agent_deploy import UserError
from safe_agent_deploy.safety.fallback import Fallback
from safe_agent_deploy.safety.guards import Guards
from safe_agent_sim.model.task import load_task
from safe_agent_sim.templates.task_template import generate_task_file
from support.helpers import DATA, create_env

BUILTIN_MODELS = DATA.parents[1] / "configs/models"
GYMNASIUM_MODELS = Path(gymnasium.__file__).parent / "envs/mujoco/assets"
ARM, LEGGED, WHEELED = "an arm", "a legged or floating robot", "a wheeled robot"
MECHANISM = "a mechanism"
LINK = '<geom type="capsule" fromto="0 0 0 0 0 0.3" size="0.03"/>'
FINGERS = "".join(
    f'<body pos="0 {side * 0.03} 0.31"><joint name="finger{side}" type="slide" axis="0 {side} 0" '
    'range="0 0.03" damping="5"/><geom size="0.01"/></body>'
    for side in (1, -1)
)
FINGER_SERVOS = "".join(
    f'<position joint="finger{side}" kp="50" ctrlrange="0 0.03"/>' for side in (1, -1)
)


def build_arm(names=("yaw", "shoulder", "elbow"), hand="", sections=""):
    """Return an arm without a site or a floor, whose elbow range excludes zero."""
    yaw, shoulder, elbow = (f"name={quoteattr(name)}" if name else "" for name in names)
    return f"""<body pos="0 0 0.1"><joint {yaw} axis="0 0 1"/>{LINK}
      <body pos="0 0 0.3"><joint {shoulder} axis="0 1 0" range="-90 90"/>{LINK}
      <body pos="0 0 0.3"><joint {elbow} axis="0 1 0" range="20 150"/>{LINK}{hand}
      </body></body></body></worldbody>{sections}"""


def build_actuators(actuator):
    return "".join(f'<{actuator} joint="{name}"/>' for name in ("elbow", "yaw", "shoulder"))


def build_actuated_arm(text, **parts):
    return build_arm(sections=f"<actuator>{text}</actuator>", **parts)


def build_cart(steering="", sections=""):
    """Return a four-wheeled cart, with the right wheels' axes mirrored."""
    wheels = "".join(
        f'<body pos="{x * 0.1} {y * 0.16} 0">{steering * (x > 0)}'
        f'<joint name="w{x}{y}" axis="0 {y} 0" armature="0.005"/>'
        '<geom type="cylinder" size="0.05 0.02" zaxis="0 1 0"/></body>'.replace("#", str(y))
        for x in (1, -1)
        for y in (1, -1)
    )
    chassis = '<geom type="box" size="0.15 0.1 0.02"/>'
    return f'<body name="cart"><freejoint/>{chassis}{wheels}</body></worldbody>{sections}'


LEGS = "".join(
    f'<body pos="{x * 0.2} {y * 0.15} 0"><joint axis="0 1 0" range="-60 60"/>'
    '<geom type="capsule" fromto="0 0 0 0 0 -0.2" size="0.02"/></body>'
    for x in (1, -1)
    for y in (1, -1)
)
FREE_BODY = '<freejoint/><geom type="box" size="0.2 0.1 0.04"/>'
THRUSTER = '<actuator><motor site="s" gear="0 0 1 0 0 0" ctrlrange="0 120"/></actuator>'
TENDON = '<tendon><fixed name="t"><joint joint="elbow" coef="2"/></fixed></tendon>'
STEERING_ACTUATORS = (
    '<actuator><position joint="s1"/><position joint="s-1"/><motor joint="w-11"/></actuator>'
)
MODELS = {
    "no actuators": (build_arm(), ARM, "hold"),
    "unlimited motors": (build_actuated_arm(build_actuators("motor")), ARM, "hold"),
    "unlimited servos": (build_actuated_arm(build_actuators('position kp="90"')), ARM, "hold"),
    "gripper": (
        build_actuated_arm(
            build_actuators('motor ctrlrange="-30 30"') + FINGER_SERVOS, hand=FINGERS
        ),
        ARM,
        "hold",
    ),
    "passive joints": (build_actuated_arm('<motor joint="yaw"/>'), MECHANISM, "damp"),
    "speed servo": (build_actuated_arm('<velocity joint="yaw"/>'), MECHANISM, "zero"),
    "ball joint": (
        build_arm(hand=f'<body pos="0 0 .3"><joint type="ball"/>{LINK}</body>'),
        MECHANISM,
        "hold",
    ),
    "tendon": (
        build_arm(sections=f'{TENDON}<actuator><position tendon="t"/></actuator>'),
        MECHANISM,
        "hold",
    ),
    "legs, no floor": (f"<body>{FREE_BODY}{LEGS}</body></worldbody>", LEGGED, "hold"),
    "drone": (
        f'<body>{FREE_BODY}<site name="s"/></body></worldbody>{THRUSTER}',
        "a flying robot",
        "constant",
    ),
    "skid steer": (build_cart(), WHEELED, "zero"),
    "car": (
        build_cart('<joint name="s#" range="-30 30" damping="1"/>', STEERING_ACTUATORS),
        WHEELED,
        "hold",
    ),
}


@pytest.fixture
def generate_task(tmp_path):
    def generate(model):
        if isinstance(model, str):
            text, model = model, tmp_path / "modèle: #1.xml"
            model.write_text(f"<mujoco><worldbody>{text}</mujoco>", encoding="utf-8")
        return generate_task_file(model, tmp_path / "tâche.yaml")

    return generate


@pytest.mark.parametrize(
    ("model", "kind", "fallback"),
    [
        *(pytest.param(*case, id=name) for name, case in MODELS.items()),
        (BUILTIN_MODELS / "arm.xml", ARM, "hold"),
        (BUILTIN_MODELS / "rover.xml", WHEELED, "zero"),
        (DATA / "crawler.xml", LEGGED, "constant"),
        (GYMNASIUM_MODELS / "ant.xml", LEGGED, "constant"),
        (GYMNASIUM_MODELS / "hopper.xml", LEGGED, "damp"),
        (GYMNASIUM_MODELS / "swimmer.xml", LEGGED, "damp"),
        (GYMNASIUM_MODELS / "reacher.xml", ARM, "hold"),
        (GYMNASIUM_MODELS / "inverted_pendulum.xml", MECHANISM, "damp"),
    ],
)
def test_template_matches_robot_kind_without_warnings(generate_task, model, kind, fallback):
    result = generate_task(model)
    spec = create_env(result.path).spec
    assert (result.kind, spec.fallback.kind, result.report.warnings) == (kind, fallback, [])
    assert spec == result.report.spec and spec.constraints


@pytest.mark.parametrize(
    "names",
    [
        ("robot:a b", "épaule, [1]", "on"),
        ("1e3", "null", "-.5"),
        ("a: b #c", "two\nlines\u2028", "'\"{"),
        ("joint2", "", ""),
        ("x" * 200, "*a", "a.b"),
    ],
)
def test_special_characters_in_names_round_trip(generate_task, names):
    sensor = f"<sensor><jointpos name={quoteattr(names[1])} joint={quoteattr(names[0])}/></sensor>"
    spec = create_env(generate_task(build_arm(names, sections=sensor)).path).spec
    expected = names if all(names) else ("joint2", "joint1", "joint2_")
    assert (
        spec.channels[0].labels == tuple(actuator.name for actuator in spec.actuators) == expected
    )


def test_home_uses_keyframe_and_actions_exclude_fingers(generate_task):
    keys = '<key qpos="0 0 1 0 0"/><key name="home" qpos="0.1 0.4 1.2 0.01 0.01"/>'
    task = load_task(generate_task(MODELS["gripper"][0] + f"<keyframe>{keys}</keyframe>").path)
    assert task.robot.home.tolist() == [0.1, 0.4, 1.2, 0.01, 0.01]
    assert list(task.robot.actuators) == ["yaw", "shoulder", "elbow"]


@pytest.mark.parametrize("name", ["no actuators", "unlimited servos", "legs, no floor"])
def test_fallback_holds_initial_pose(generate_task, name):
    env = create_env(generate_task(MODELS[name][0]).path)
    fallback, observation = Fallback(env.spec, Guards(env.spec)), env.reset()
    fallback.hold_anew()
    start = observation[0, :3]
    for _ in range(50):
        measurements = observation[0, : len(env.spec.labels)]
        observation, *_ = step = env.step(fallback.compute_action(measurements, age=0)[None])
        assert not step.done[0]
    assert observation[0, :3] == pytest.approx(start, abs=0.1) and not step.costs.any()


def test_mirrored_wheels_drive_forward(generate_task):
    velocity = {"term": "base_velocity", "body": "cart"}
    env = create_env(generate_task(build_cart()).path, observations={"v": velocity}, randomise={})
    env.reset()
    speeds = [env.step(np.array([[0.15, 0]])).observation[0] for _ in range(8)]
    assert speeds[-1] == pytest.approx([0.15, 0, 0], abs=0.02)


def test_uncommented_keep_out_zone_excludes_goals(generate_task):
    result = generate_task(build_arm())
    text = re.sub(r"# (zones:|  fixture:|outside:|keep_out:)", r"\1", result.text)
    result.path.write_text(text, encoding="utf-8")
    env = create_env(result.path, 20)
    env.reset()
    assert env.spec.constraints[-1].name == "keep_out"
    assert (
        env.world.zone("fixture").compute_signed_distance(env.world.goal("target").values) > 0
    ).all()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (f"{LINK}</worldbody>", "needs from 1 to 256 joints"),
        (f"<body>{FREE_BODY}</body></worldbody>", "no actuator, and no hinge or slide"),
        ("<body>", "XML"),
        (DATA / "absent.xml", "there is no file"),
    ],
)
def test_invalid_model_is_rejected_without_output(generate_task, tmp_path, model, message):
    with pytest.raises(UserError, match=message):
        generate_task(model)
    assert not list(tmp_path.glob("*.yaml"))


@pytest.mark.parametrize(("name", "message"), [("a.xml", "not valid UTF-8"), ("a.mjcf", "end in")])
def test_wrong_encoding_or_suffix_is_rejected(generate_task, tmp_path, name, message):
    text = f"<mujoco><worldbody>{build_arm(('épaule', '', ''))}</mujoco>"
    (tmp_path / name).write_text(text, encoding="latin-1")
    with pytest.raises(UserError, match=message):
        generate_task(tmp_path / name)


def test_existing_file_is_not_overwritten(generate_task, tmp_path):
    (tmp_path / "tâche.yaml").write_text("original")
    with pytest.raises(UserError, match="exists"):
        generate_task(build_arm())
    assert (tmp_path / "tâche.yaml").read_text() == "original"
