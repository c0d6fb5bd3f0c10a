import msgspec
import mujoco
import numpy as np
import pytest

from safe_agent_deploy import UserError
from safe_agent_sim.common.schema import PhysicsConfig
from safe_agent_sim.mjcf import mesh_formats
from safe_agent_sim.model import urdf
from safe_agent_sim.model.assets import make_self_contained
from safe_agent_sim.model.builder import read_model
from safe_agent_sim.model.task import build_task
from safe_agent_sim.templates.model_import import import_model
from safe_agent_sim.viewer.urdf_visuals import add_urdf_visuals
from support.run_directories import TETRAHEDRON
from support.urdf_models import (
    BOX,
    LIMIT,
    TETRAHEDRON_VERTICES,
    build_arm,
    build_ascii_stl,
    build_binary_stl,
    build_collada,
    build_collada_archive,
    build_joint,
    build_link,
    build_mesh,
    build_quadruped,
    build_visual,
    write_file,
    write_urdf,
)


@pytest.fixture(autouse=True)
def clear_search_paths(monkeypatch):
    monkeypatch.delenv("ROS_PACKAGE_PATH", raising=False)
    monkeypatch.delenv("AMENT_PREFIX_PATH", raising=False)


@pytest.fixture
def load_model(tmp_path):
    def load(elements, **physics):
        path = write_urdf(tmp_path / "src/robot/urdf/robot.urdf", elements)
        return read_model(path, PhysicsConfig(**physics))[1]

    return load


def compute_data(model):
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return data


def get_mesh_vertices(model, body):
    """Return the distinct vertices of the model's only mesh in the frame of `body`, sorted."""
    data, geom = compute_data(model), np.flatnonzero(model.geom_dataid == 0)[0]
    vertices = model.mesh_vert @ data.geom_xmat[geom].reshape(3, 3).T + data.geom_xpos[geom]
    return np.unique((vertices - data.body(body).xpos).round(5), axis=0)


@pytest.mark.parametrize(
    ("reference", "location"),
    [
        ("package://robot/meshes/a.obj", "src/robot/meshes/a.obj"),
        ("package://sibling/a.obj", "src/sibling/a.obj"),
        ("package://renamed/meshes/a.obj", "src/robot/meshes/a.obj"),
        ("package://other/a.obj", "ros/other/a.obj"),
        ("package://other/a.obj", "ros/repository/other/a.obj"),
        ("package://other/a.obj", "ament/share/other/a.obj"),
        ("file://$(find other)/a.obj", "ament/share/other/a.obj"),
        ("file://{}/my%20meshes/a.obj", "my meshes/a.obj"),
        ("{}/a.obj", "a.obj"),
        ("./..//meshes/a.obj", "src/robot/meshes/a.obj"),
        ("meshes\\a.obj", "src/robot/meshes/a.obj"),
    ],
)
def test_resolves_mesh_reference(load_model, tmp_path, monkeypatch, reference, location):
    write_file(tmp_path / location, TETRAHEDRON).with_name("package.xml").touch()
    monkeypatch.setenv("ROS_PACKAGE_PATH", f"{tmp_path}/absent:{tmp_path}/ros")
    monkeypatch.setenv("AMENT_PREFIX_PATH", f"{tmp_path}/ament")
    model = load_model(build_arm(build_mesh(reference.format(tmp_path))))
    np.testing.assert_allclose(get_mesh_vertices(model, "lower"), sorted(TETRAHEDRON_VERTICES))


@pytest.mark.parametrize(
    ("name", "text", "offset"),
    [
        ("a.DAE", build_collada(), 0.05),
        ("a.stl", build_ascii_stl(), 0),
        ("a.stl", build_binary_stl() + b"\n", 0),
    ],
    ids=["collada", "ascii", "padded"],
)
def test_decodes_collision_mesh(load_model, tmp_path, name, text, offset):
    model = load_model(build_arm(build_mesh(write_file(tmp_path / name, text))))
    expected = np.add(sorted(TETRAHEDRON_VERTICES), [offset, 0, 0])
    np.testing.assert_allclose(get_mesh_vertices(model, "lower"), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.obj", "", "cannot find the collision mesh 'package://robot/a.obj'.*ROS_PACKAGE_PATH"),
        ("a.glb", "", "unsupported format"),
        ("a.dae", "<COLLADA", "cannot read the mesh"),
        ("a.stl", "version https://git-lfs", "it has no triangles"),
        ("a.dae", build_collada(instance_depth=40), "more than 40 triangles"),
        ("a.dae", b" " + build_collada_archive(), "it is an archive"),
        ("a.dae", '<!DOCTYPE COLLADA [<!ENTITY a "x">]>' + build_collada(), "XML entity 'a'"),
    ],
    ids=["missing", "format", "corrupt", "pointer", "expansion", "archive", "entity"],
)
def test_rejects_collision_mesh(load_model, tmp_path, monkeypatch, name, text, message):
    monkeypatch.setattr(mesh_formats, "MAX_TRIANGLE_COUNT", 40)
    write_file(tmp_path / "src/robot" / name, text)
    with pytest.raises(UserError, match=message):
        load_model(build_arm(build_mesh(f"package://robot/a{name[1:]}")))


def test_copies_only_mesh_files(tmp_path):
    """MuJoCo reads only the first shape of a `<geometry>`, so the second one is never decoded."""
    other_file = write_file(tmp_path / "private/notes.txt", "not a mesh")
    original = write_urdf(tmp_path / "robot.urdf", build_arm(BOX + build_mesh(other_file)))
    read_model(original)
    copy = write_file(tmp_path / "run/robot.urdf", original.read_bytes())
    make_self_contained(original, copy, copy.parent)
    assert [path for path in copy.parent.rglob("*") if path.is_file()] == [copy]


@pytest.mark.parametrize("discards_visuals", ["true", "false"])
def test_missing_visual_mesh_does_not_block(load_model, discards_visuals):
    extension = f'<mujoco><compiler discardvisual="{discards_visuals}"/></mujoco>'
    model = load_model([extension, *build_arm(extra=build_visual(build_mesh("package://x/a.dae")))])
    assert (model.ngeom, model.nmesh) == (3, 0)


def test_visuals_match_collision_geoms_with_same_origin(tmp_path):
    origin = '<origin xyz="0.1 0.2 0.3" rpy="0.3 0.5 0.7"/>'
    box = '<box size="0.1 0.2 0.3"/>'
    shapes = build_visual(box, origin + '<material name="red"/>')
    shapes += f'<collision name="reference">{origin}<geometry>{box}</geometry></collision>'
    elements = [
        '<material name="red"><color rgba="1 0 0 1"/></material>',
        *build_arm(extra=build_visual(build_mesh("a.dae"))),
        build_link("camera", None, extra=shapes),
        build_joint("tool0", "camera", "fixed", rpy="0.2 0.4 0.6"),
        build_link("broken", extra=build_visual(build_mesh("b.obj")) + build_visual(BOX)),
        build_joint("lower", "broken"),
    ]
    write_file(tmp_path / "a.dae", build_collada())
    write_file(tmp_path / "b.obj", "corrupt")
    mj_spec, simulated = read_model(path := write_urdf(tmp_path / "robot.urdf", elements))
    add_urdf_visuals(mj_spec, simulated, path)
    model = mj_spec.compile()
    assert simulated.nmesh == 0
    expected = np.add(sorted(TETRAHEDRON_VERTICES), [0.05, 0, 0])
    np.testing.assert_allclose(get_mesh_vertices(model, "lower"), expected, atol=1e-6)
    visual = model.geom(np.flatnonzero(model.geom_contype == 0)[-1])
    for field in ("pos", "quat", "size", "bodyid"):
        np.testing.assert_allclose(getattr(visual, field), getattr(model.geom("reference"), field))
    assert visual.rgba.tolist() == [1, 0, 0, 1] and model.geom("reference").group == 3
    assert model.geom_group[model.geom_bodyid == model.body("broken").id].tolist() == [0]


def test_reads_uppercase_suffix(tmp_path):
    write_file(tmp_path / "a.STL", build_binary_stl())
    model = read_model(write_urdf(tmp_path / "robot.URDF", build_arm(build_mesh("a.STL"))))[1]
    assert (model.njnt, model.nmesh) == (2, 1)


def test_reads_limits_dynamics_and_mimic(load_model):
    mimic = '<mimic joint="lower_joint" multiplier="-2" offset="0.1"/>'
    dynamics = '<limit effort="4" velocity="0"/><dynamics damping="0.3" friction="0.2"/>'
    model = load_model(
        [
            *build_arm(),
            build_link("follower"),
            build_joint("lower", "follower", "continuous", extra=mimic + dynamics),
        ]
    )
    assert urdf.get_velocity_limits(model).tolist() == [3, 3, np.inf]
    assert model.jnt_actfrcrange[:, 1].tolist() == [20, 20, 4]
    assert model.jnt_range[0].tolist() == [-1.5, 1.2] and not model.jnt_limited[2]
    assert (model.dof_damping[2], model.dof_frictionloss[2]) == (0.3, 0.2)
    assert urdf.find_mimic_joints(model) == {2: 1}
    assert model.eq_data[0, :2].tolist() == [0.1, -2]
    assert urdf.list_import_notes(model) == []


def build_arm_task(directory, **sections):
    actions = {"joints": {"term": "torque", "joints": ["upper_joint"], "max_torque": 5}}
    document = {"version": 1, "name": "arm", "model": "robot.urdf", "period": 0.02}
    document |= {"episode_steps": 5, "actions": actions, "observations": {}, "rewards": {}}
    document["safety"] = {"fallback": {"kind": "zero"}}
    return build_task(document | sections, "task", directory)


def test_fixed_links_are_sites_and_site_parents(tmp_path):
    write_urdf(tmp_path / "robot.urdf", build_arm())
    sites = {"base": {"body": "upper"}, "tip": {"body": "tool0", "at": [0, 0, 0.1]}}
    data = compute_data(build_arm_task(tmp_path, sites=sites).model)
    np.testing.assert_allclose(data.site("tool0").xpos, [0, 0, 0.8])
    np.testing.assert_allclose(data.site("tip").xpos, [0, -0.1, 0.8])
    np.testing.assert_allclose(data.site("base").xpos, [0, 0, 0.3])


def test_released_digest_of_model_without_annotations_matches(tmp_path, monkeypatch):
    write_urdf(tmp_path / "robot.urdf", build_arm())
    with monkeypatch.context() as patch:
        patch.setattr(urdf, "_add_annotations", lambda *_: None)
        released_digest = build_arm_task(tmp_path).model_digest
    task = build_arm_task(tmp_path)
    assert task.model_digest != released_digest and task.matches_model_digest(released_digest)
    write_urdf(tmp_path / "robot.urdf", build_arm(mass=2))
    assert not build_arm_task(tmp_path).matches_model_digest(released_digest)


def test_model_without_new_keys_simulates_as_mujoco_import(tmp_path):
    write_file(tmp_path / "a.obj", TETRAHEDRON)
    elements = [*build_arm(build_mesh("a.obj")), build_link("cover", mass=0)]
    elements += [build_joint("lower", "cover", "fixed"), build_link("overlapping")]
    elements.append(build_joint("base", "overlapping", xyz="0.05 0 0"))
    path = write_urdf(tmp_path / "robot.urdf", elements)
    trajectories = []
    for model in (read_model(path)[1], mujoco.MjModel.from_xml_path(str(path))):
        data = compute_data(model)
        data.qvel[:] = 2
        mujoco.mj_step(model, data, 100)
        trajectories.append([*data.qpos, *model.body_mass, model.ngeom])
    assert trajectories[0] == trajectories[1]


@pytest.mark.parametrize("kind", [None, "fixed", "floating"])
def test_floating_base_falls_freely(load_model, kind):
    world = ['<link name="world"/>', build_joint("world", "base_link", kind)] if kind else []
    model = load_model([*world, *build_quadruped()], floating_base=True)
    assert model.joint(0).name == ("base_link_joint" if kind == "floating" else "root")
    assert model.njnt == 9 and model.body_subtreemass[1] == pytest.approx(7.4)
    assert model.geom("b0_collision").bodyid == model.body("b0").id
    np.testing.assert_allclose(compute_data(model).qacc[:3], [0, 0, -9.81], atol=1e-9)


def test_floating_base_extends_mjcf_keyframes(tmp_path):
    body = '<body pos="0 0 2"><geom size="1"/><body><joint/><geom size="1"/></body></body>'
    keyframe = '<keyframe><key qpos="0.5" qvel="3"/></keyframe>'
    path = write_file(
        tmp_path / "a.xml", f"<mujoco><worldbody>{body}</worldbody>{keyframe}</mujoco>"
    )
    model = read_model(path, PhysicsConfig(floating_base=True))[1]
    assert model.key_qpos.tolist() == [[0, 0, 2, 1, 0, 0, 0, 0.5]]
    assert model.key_qvel.tolist() == [[0] * 6 + [3]]


def test_floating_base_rejects_joint_to_world(load_model):
    elements = ['<link name="world"/>', build_joint("world", "base"), *build_arm()]
    with pytest.raises(UserError, match="the joint 'base_joint' attaches"):
        load_model(elements, floating_base=True)


def build_rover():
    elements = [build_link("base"), build_link("left"), build_link("right")]
    return elements + [build_joint("base", name, "continuous") for name in ("left", "right")]


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        (build_quadruped(), True),
        (build_rover(), True),
        (build_quadruped(direction=1), False),
        (build_arm(), False),
        (
            [
                '<link name="world"/>',
                build_joint("world", "base_link", "fixed"),
                *build_quadruped(),
            ],
            False,
        ),
    ],
    ids=["quadruped", "rover", "hand", "arm", "anchored"],
)
def test_guesses_floating_base(load_model, elements, expected):
    assert urdf.has_floating_base(load_model(elements)) is expected


@pytest.mark.parametrize(("kind", "joint_count"), [(None, 9), ("legged", 9), ("arm", 8)])
def test_kind_overrides_floating_base_guess(tmp_path, kind, joint_count):
    path = write_urdf(tmp_path / "robot.urdf", build_quadruped())
    imported = import_model(path, kind)
    physics = imported.add_physics_keys({"physics": {"floor": 0}})["physics"]
    model = read_model(path, msgspec.convert(physics, PhysicsConfig))[1]
    assert model.njnt == imported.model.njnt == joint_count and physics["floor"] == 0


@pytest.mark.parametrize(
    ("options", "mass", "moments"),
    [
        ({"moments": (0.01, 0.01, 0.04)}, 1, [0.02, 0.02, 0.04]),
        ({"moments": (0, 0, 0)}, 1, [1e-4] * 3),
        ({"geometry": None, "mass": 0}, 1e-3, [1e-7] * 3),
    ],
)
def test_repairs_inertia(load_model, options, mass, moments):
    model = load_model(build_arm(**options))
    rotation = compute_data(model).body("lower").ximat.reshape(3, 3)
    tensor = rotation * model.body("lower").inertia @ rotation.T
    np.testing.assert_allclose(tensor, np.diag(moments), rtol=1e-4, atol=1e-12)
    assert model.body("lower").mass == mass and model.body("upper").inertia.tolist() == [0.01] * 3
    (note,) = urdf.list_import_notes(model)
    assert note.endswith(": lower")


def test_link_without_inertial_is_massless_with_new_keys(load_model):
    elements = [*build_arm(), build_link("cover", mass=0), build_joint("lower", "cover", "fixed")]
    assert load_model(elements, exclude_false_contacts=True).body("lower").mass == 1
    model = load_model(elements)
    assert model.body("lower").mass == pytest.approx(2)
    assert urdf.list_import_notes(model)[0].endswith("1000 kg/m³: cover")


def test_excludes_false_contacts_only(load_model):
    elements = [build_link(name) for name in ("base", "first", "second")]
    elements += [
        build_link("third", center="0 0 0.3"),
        build_joint("base", "first", xyz="0 0 0.04"),
        build_joint("first", "second", xyz="0 0 0.04"),
        build_joint("second", "third", "continuous", xyz="0 0 0.2", extra=LIMIT),
    ]
    assert compute_data(load_model(elements)).ncon
    model = load_model(elements, exclude_false_contacts=True)
    data = compute_data(model)
    assert data.ncon == 0
    data.qpos[2] = np.pi
    mujoco.mj_forward(model, data)
    colliding = {model.body(body).name for body in model.geom_bodyid[data.contact.geom].flat}
    assert {"base", "third"} <= colliding


@pytest.mark.parametrize("name", ["arm.urdf.xacro", "arm.urdf"])
def test_xacro_error_names_command(tmp_path, name):
    path = write_urdf(tmp_path / name, ['<xacro:arm length="${2 * 0.1}"/>'])
    with pytest.raises(UserError, match=rf"`xacro \S+/{name} -o \S+/arm(\.expanded)?\.urdf`"):
        read_model(path)
