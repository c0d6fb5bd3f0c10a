"""Import of URDF files: MuJoCo's parser, plus the meshes, frames and limits that it omits.

The data that MuJoCo has no field for is stored in the model's sites and custom elements, which
do not affect its dynamics.
"""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_sim.mjcf.mesh_formats import needs_decoding, read_mesh_vertices
from safe_agent_sim.mjcf.urdf_document import get_attribute, parse_vector
from safe_agent_sim.mjcf.urdf_meshes import MeshResolver
from safe_agent_sim.model.floating_base import add_free_joint, is_mobile_robot
from safe_agent_sim.model.inertia_repair import (
    list_inferred_masses,
    remove_inferred_masses,
    repair_inertias,
)
from safe_agent_sim.model.naming import FREE, get_by_name, list_names, make_unique_name

LINK_SITE_GROUP = 4
"""The group of the sites that mark links. It is not rendered."""

_PREFIX = "urdf:"
_VELOCITY_PREFIX, _NOTE_PREFIX = f"{_PREFIX}velocity:", f"{_PREFIX}note:"
_ROOT_LINK_KEY = f"{_PREFIX}root_link"
_SCALAR_JOINT_TYPES = ("revolute", "continuous", "prismatic")


def import_urdf(
    path: Path, robot: Element, floating_base: bool, keep_base_body: bool
) -> tuple[mujoco.MjSpec, mujoco.MjModel]:
    """Parse and compile the URDF file at `path`, whose root element is `robot`.

    Either flag also names the collision geoms after their links, and makes the links without
    `<inertial>` massless. With neither, the names and masses are MuJoCo's, as released.

    Args:
        path: An absolute path.
        robot: The result of `read_urdf_document`.
        floating_base: Whether to add a free joint.
        keep_base_body: Whether a fixed base stays a body, instead of merging into the world body.
    """

    def build_spec(repairs_inertias: bool) -> mujoco.MjSpec:
        # `from_file` selects its parser by a lowercase suffix.
        mj_spec = (
            mujoco.MjSpec.from_file(str(path))
            if path.suffix.islower()
            else mujoco.MjSpec.from_string(path.read_text("utf-8", errors="replace"))
        )
        _resolve_meshes(mj_spec, MeshResolver(path, robot))
        if floating_base:
            add_free_joint(mj_spec)
        if floating_base or keep_base_body:
            _name_collision_geoms(mj_spec)
            remove_inferred_masses(mj_spec)
        if keep_base_body:
            # MuJoCo does not merge a body that another element references.
            for body in mj_spec.worldbody.bodies:
                mj_spec.add_tuple(
                    name=f"{_PREFIX}base:{body.name}",
                    objtype=[int(mujoco.mjtObj.mjOBJ_BODY)],
                    objname=[body.name],
                    objprm=[0],
                )
        notes = _list_file_defects(mj_spec, robot) + (
            repair_inertias(mj_spec) if repairs_inertias else []
        )
        _add_annotations(mj_spec, robot, notes)
        return mj_spec

    try:
        try:
            mj_spec = build_spec(repairs_inertias=False)
            model = mj_spec.compile()
        except ValueError as error:
            if "inertia" not in str(error):
                raise
            mj_spec = build_spec(repairs_inertias=True)
            model = mj_spec.compile()
    except (ValueError, UserError):
        if _contains_xacro(robot):
            raise make_xacro_error(path) from None
        raise
    if not model.njnt and _contains_xacro(robot):
        raise make_xacro_error(path)
    if robot.find("link") is None:
        raise UserError("the <robot> element has no <link>")
    return mj_spec, model


def make_xacro_error(path: Path) -> UserError:
    """Return the error for an unexpanded Xacro file, with the command that expands it."""
    stem = re.sub(r"(\.urdf|\.xml)?(\.xacro)?$", "", path.name, count=1)
    name = f"{stem}.urdf" if path.suffix == ".xacro" else f"{stem}.expanded.urdf"
    command = shlex.join(["xacro", str(path), "-o", str(path.with_name(name))])
    return UserError(
        "a Xacro file is not expanded automatically, because it can run Python code; if you "
        f"trust it, run `{command}` in your ROS environment, and pass that output file"
    )


def get_velocity_limits(model: mujoco.MjModel) -> Floats:
    """Return each joint's velocity limit, [njnt] in rad/s or m/s; inf where the file gives none."""
    limits = np.full(model.njnt, np.inf)
    for joint, name in enumerate(list_names(model, "joint")):
        index = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_NUMERIC, _VELOCITY_PREFIX + name)
        if index >= 0:
            limits[joint] = model.numeric_data[model.numeric_adr[index]]
    return limits


def find_mimic_joints(model: mujoco.MjModel) -> dict[int, int]:
    """Map the index of each follower joint to its leader's, for the active joint equalities."""
    is_mimic = (model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & (model.eq_obj2id >= 0)
    is_mimic &= model.eq_active0.astype(bool)
    followers, leaders = model.eq_obj1id[is_mimic], model.eq_obj2id[is_mimic]
    return dict(zip(followers.tolist(), leaders.tolist(), strict=True))


def is_urdf_model(model: mujoco.MjModel) -> bool:
    """Return whether `model` was imported from a URDF file."""
    return _ROOT_LINK_KEY in _read_texts(model)


def is_anchored(model: mujoco.MjModel) -> bool:
    """Return whether the file relates the robot to the world: as MJCF, or by a `world` link."""
    return _read_texts(model).get(_ROOT_LINK_KEY, "world") == "world"


def has_floating_base(model: mujoco.MjModel) -> bool:
    """Guess whether `model` is a URDF of a mobile robot that needs `physics.floating_base`.

    False for MJCF, for a model with a free joint, and for a URDF whose root link is `world`.
    """
    return not is_anchored(model) and FREE not in model.jnt_type and is_mobile_robot(model)


def list_import_notes(model: mujoco.MjModel) -> list[str]:
    """Describe the values of a URDF file that the import ignored, inferred or repaired."""
    return [text for name, text in _read_texts(model).items() if name.startswith(_NOTE_PREFIX)]


def add_link_site(
    mj_spec: mujoco.MjSpec, model: mujoco.MjModel, name: str, link: str, offset: Sequence[float]
) -> mujoco.MjsSite:
    """Add the site `name` at `offset` in the frame of `link`, even if that is not a body.

    The site of a link that is also called `name` is renamed.
    """
    body, origin, quat = get_by_name("body", get_link_frames(model), link)
    if name in list_names(model, "site"):
        mj_spec.site(name).name = make_unique_name(_PREFIX + name, list_names(model, "site"))
    position = np.empty(3)
    mujoco.mju_rotVecQuat(position, np.array(offset, dtype=float), quat)
    return mj_spec.body(body).add_site(name=name, pos=origin + position, quat=quat)


def get_link_frames(model: mujoco.MjModel) -> dict[str, tuple[str, Floats, Floats]]:
    """Map each link to the name of its body, and its position and quaternion in that body."""
    bodies, sites = list_names(model, "body"), list_names(model, "site")
    frames = {
        sites[site].removeprefix(_PREFIX): (
            bodies[model.site_bodyid[site]],
            model.site_pos[site],
            model.site_quat[site],
        )
        for site in np.flatnonzero(model.site_group == LINK_SITE_GROUP)
    }
    return frames | {name: (name, np.zeros(3), np.array([1.0, 0, 0, 0])) for name in bodies}


def remove_annotations(mj_spec: mujoco.MjSpec) -> None:
    """Delete the sites and custom elements that `import_urdf` adds to MuJoCo's own import."""
    elements = [site for site in mj_spec.sites if site.group == LINK_SITE_GROUP]
    elements += [
        element
        for element in [*mj_spec.numerics, *mj_spec.texts]
        if element.name.startswith(_PREFIX)
    ]
    for element in elements:
        mj_spec.delete(element)


def _read_texts(model: mujoco.MjModel) -> dict[str, str]:
    return {
        mujoco.mj_id2name(model, mujoco.mjtObj.mjOBJ_TEXT, index): bytes(
            model.text_data[start : start + size - 1]
        ).decode(errors="replace")
        for index, (start, size) in enumerate(zip(model.text_adr, model.text_size, strict=True))
    }


def _contains_xacro(robot: Element) -> bool:
    return any(
        element.tag.startswith("xacro:") or any("${" in value for value in element.attrib.values())
        for element in robot.iter()
    )


def _resolve_meshes(mj_spec: mujoco.MjSpec, resolver: MeshResolver) -> None:
    """Give each mesh an absolute path or decoded vertices, and delete unreadable visual meshes."""
    # With `discardvisual="false"`, the spec also has visual meshes.
    visual_files = {} if mj_spec.compiler.discardvisual else resolver.find_visual_files()
    references = {
        _normalize_reference(reference, resolver.strips_paths): reference
        for reference in [*visual_files, *resolver.collision_references]
    }
    collision_files = resolver.find_collision_files()
    collision_meshes = {geom.meshname for geom in mj_spec.geoms if geom.contype}
    mj_spec.strippath = False
    for mesh in mj_spec.meshes:
        reference = references.get(_normalize_reference(mesh.file, False), mesh.file)
        if mesh.name in collision_meshes:
            if (file := collision_files.get(reference)) is None:
                raise resolver.make_collision_error(reference)
        elif (file := visual_files.get(reference)) is None or needs_decoding(file):
            for geom in mj_spec.geoms:
                if geom.meshname == mesh.name:
                    mj_spec.delete(geom)
            mj_spec.delete(mesh)
            continue
        if needs_decoding(file):
            # Without faces, MuJoCo uses the convex hull, which is also the shape that collides.
            mesh.file, mesh.uservert = "", read_mesh_vertices(file).ravel()
        else:
            mesh.file = str(file)


def _normalize_reference(reference: str, strips_path: bool) -> str:
    reference = reference.replace("\\", "/")
    return reference.rpartition("/")[2] if strips_path else reference


def _name_collision_geoms(mj_spec: mujoco.MjSpec) -> None:
    used = {geom.name for geom in mj_spec.geoms}
    for body in mj_spec.bodies:
        unnamed = [geom for geom in body.geoms if geom.contype and not geom.name]
        for index, geom in enumerate(unnamed):
            geom.name = make_unique_name(f"{body.name}_collision{index or ''}", used)
            used.add(geom.name)


def _add_annotations(mj_spec: mujoco.MjSpec, robot: Element, notes: list[str]) -> None:
    for body in mj_spec.bodies[1:]:
        if not body.joints:
            body.add_site(name=body.name, size=[0.005] * 3, group=LINK_SITE_GROUP)
    for joint in robot.iterfind("joint"):
        if joint.get("type") in _SCALAR_JOINT_TYPES:
            with error_context(f"joint {joint.get('name')!r}"):
                (limit,) = np.abs(parse_vector(joint, "limit", "velocity", [0]))
            # Exporters write 0 for a limit that was not entered.
            if 0 < limit < np.inf:
                name = _VELOCITY_PREFIX + joint.get("name", "")
                mj_spec.add_numeric(name=name, data=[limit], size=1)
    children = {get_attribute(joint, "child", "link") for joint in robot.iterfind("joint")}
    links = [link.get("name") for link in robot.iterfind("link")]
    root_link = next((name for name in links if name and name not in children), "world")
    mj_spec.add_text(name=_ROOT_LINK_KEY, data=root_link)
    for index, note in enumerate(notes):
        mj_spec.add_text(name=f"{_NOTE_PREFIX}{index}", data=note)


def _list_file_defects(mj_spec: mujoco.MjSpec, robot: Element) -> list[str]:
    """Describe the values for which MuJoCo's parser substitutes a default without an error."""
    joints = {
        joint.get("name", ""): joint
        for joint in robot.iterfind("joint")
        if joint.get("type") in _SCALAR_JOINT_TYPES
    }
    names_by_defect = {
        "these links have no <inertial>, so their mass is that of their collision shapes at "
        "1000 kg/m³": list_inferred_masses(mj_spec),
        "these joints have no position limits, because `lower` is not below `upper`": [
            name
            for name, joint in joints.items()
            if joint.get("type") != "continuous" and not _has_position_limits(joint)
        ],
        "the <mimic> of these joints is ignored, because it names no movable joint": [
            name
            for name, joint in joints.items()
            if joint.find("mimic") is not None
            and get_attribute(joint, "mimic", "joint") not in joints
        ],
        "these Xacro elements are ignored; expand them with `xacro`": sorted(
            {element.tag for element in robot.iter() if element.tag.startswith("xacro:")}
        ),
    }
    return [f"{defect}: {', '.join(names)}" for defect, names in names_by_defect.items() if names]


def _has_position_limits(joint: Element) -> bool:
    lower, upper = (parse_vector(joint, "limit", key, [0])[0] for key in ("lower", "upper"))
    return bool(lower < upper)
