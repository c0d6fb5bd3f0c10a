"""Compilation of a task's model: its file plus actuators, sites, a floor and obstacles."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import mujoco
import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError, error_context
from safe_agent_sim.common.name_patterns import expand_mapping
from safe_agent_sim.common.schema import ObjectConfig, PhysicsConfig, SiteConfig, TaskConfig
from safe_agent_sim.common.term_loader import build_term
from safe_agent_sim.mjcf.size_limits import check_model_size
from safe_agent_sim.mjcf.urdf_document import URDF_SUFFIXES, read_urdf_document
from safe_agent_sim.model import action_terms, base_actions, urdf
from safe_agent_sim.model.actuator_editing import ActuatorBuildContext
from safe_agent_sim.model.actuators import (
    ActuatorInfo,
    ActuatorSelection,
    build_actuator_info,
    list_actuator_names,
)
from safe_agent_sim.model.control_laws import classify_actuator
from safe_agent_sim.model.false_contacts import find_false_contacts
from safe_agent_sim.model.floating_base import add_free_joint
from safe_agent_sim.model.frictionless_geoms import remove_friction
from safe_agent_sim.model.kinematic_tree import find_root_body, is_outside_range
from safe_agent_sim.model.locked_joints import lock_joints
from safe_agent_sim.model.naming import (
    FREE,
    find_index,
    get_qpos_columns,
    list_names,
    list_scalar_joint_names,
)
from safe_agent_sim.model.terrain_geometry import add_terrain

SpecModifier = Callable[[mujoco.MjSpec], None]
ACTION_MODULES = [action_terms, base_actions]
_ALL_GROUPS = 2**31 - 1
_SITE_SIZE = [0.008] * 3


@dataclass(frozen=True)
class RobotModel:
    """A task's compiled model, with its spec and its home `qpos`, [nq]."""

    mj_spec: mujoco.MjSpec
    model: mujoco.MjModel
    home: Floats
    actuators: dict[str, ActuatorInfo]
    """The policy's actuators, in action order."""
    _extended_models: dict[tuple[str, ...], mujoco.MjModel] = field(default_factory=dict)

    def compile_with(self, modifiers: Mapping[str, SpecModifier]) -> mujoco.MjModel:
        """Return the model with the requested sensors and options, cached by modifier names."""
        if (key := tuple(modifiers)) not in self._extended_models:
            with convert_compile_errors():
                mj_spec = self.mj_spec.copy()
                for modify in modifiers.values():
                    modify(mj_spec)
                self._extended_models[key] = mj_spec.compile()
        return self._extended_models[key]


def read_model(
    path: Path, physics: PhysicsConfig | None = None
) -> tuple[mujoco.MjSpec, mujoco.MjModel]:
    """Parse and compile a model file, after checking its expanded size.

    Unnamed joints, bodies, sites and geoms are named in the spec, so that added elements can
    reference them. Of `physics`, only `floating_base` and `exclude_false_contacts` are applied.
    """
    floating_base = physics is not None and physics.floating_base is True
    excludes_contacts = physics is not None and physics.exclude_false_contacts is True
    if not path.is_file():
        raise UserError(f"there is no file {path}")
    if path.suffix == ".xacro":
        raise urdf.make_xacro_error(path)
    if path.suffix not in (*URDF_SUFFIXES, ".mjz"):
        raise UserError(f"{path}: a model's file name must end in .xml, .urdf or .mjz")
    # MuJoCo would write MUJOCO_LOG.TXT into the working directory and print every divergence.
    log = mujoco.MjLogConfig.get()
    log.logto_file = log.logto_console = False
    log.set()
    try:
        with error_context(path), convert_compile_errors():
            check_model_size(path.absolute())
            mj_spec, model = _compile_file(path.absolute(), floating_base, excludes_contacts)
            if "\ufffd" in model.names.decode(errors="replace"):
                raise UserError("a name is not valid UTF-8; save the model in that encoding")
    except UserError as error:
        if "'mujocoinclude'" not in str(error):
            raise
        raise UserError(f"{path} is an MJCF fragment; pass a file that includes it") from None
    for kind, elements in [
        ("joint", mj_spec.joints),
        ("body", mj_spec.bodies),
        ("site", mj_spec.sites),
        ("geom", mj_spec.geoms),
    ]:
        names = list_names(model, kind)
        for element in elements:
            if not element.name and element.id >= 0:
                element.name = names[element.id]
    if excludes_contacts and (pairs := find_false_contacts(model)):
        names = list_names(model, "body")
        for first, second in pairs:
            mj_spec.add_exclude(bodyname1=names[first], bodyname2=names[second])
        with convert_compile_errors():
            model = mj_spec.compile()
    return mj_spec, model


def _compile_file(
    path: Path, floating_base: bool, keep_base_body: bool
) -> tuple[mujoco.MjSpec, mujoco.MjModel]:
    if (robot := read_urdf_document(path)) is not None:
        return urdf.import_urdf(path, robot, floating_base, keep_base_body)
    mj_spec = mujoco.MjSpec.from_file(str(path))
    if floating_base:
        add_free_joint(mj_spec)
    return mj_spec, mj_spec.compile()


def build_robot_model(path: Path, config: TaskConfig) -> RobotModel:
    """Apply the task's `config` to the model at `path`, and compile it."""
    with error_context("model"):
        mj_spec, original = read_model(path, config.physics)
    if config.physics.locked_joints:
        with error_context("physics.locked_joints"), convert_compile_errors():
            lock_joints(mj_spec, original, config.physics.locked_joints)
            original = mj_spec.compile()
    with error_context("physics.frictionless"):
        remove_friction(mj_spec, original, config.physics.frictionless or [])
    with error_context("home"):
        home = _build_home_qpos(original, config.home)
    _set_physics(mj_spec, original, config.physics)
    for name, site in config.sites.items():
        with error_context(f"sites.{name}"):
            _add_site(mj_spec, original, name, site)
    for name, object_config in config.arena.objects.items() if config.arena else ():
        with error_context(f"arena.objects.{name}"):
            _add_obstacles(mj_spec, name, object_config)

    actions: dict[str, ActuatorSelection] = {}
    for key, entry in config.actions.items():
        context = ActuatorBuildContext(mj_spec, original, home)
        for name, action in build_term(ACTION_MODULES, context, entry, f"actions.{key}").items():
            if name in actions:
                raise UserError(f"actions.{key}: {name!r} is commanded twice")
            actions[name] = action
    if not config.actions:
        actions = {
            name: ActuatorSelection(index)
            for index, name in enumerate(list_actuator_names(original))
        }
    if config.terrain:
        with error_context("terrain"), convert_compile_errors():
            add_terrain(mj_spec, config)
    with error_context("actions" if config.actions else "model"):
        if not actions:
            raise UserError("there are no actuators; add some under `actions`")
        with convert_compile_errors():
            model = mj_spec.compile()
        actuators = {
            name: build_actuator_info(model, name, actions[name], home) for name in actions
        }
        for name, actuator in actuators.items():
            index = actions[name].actuator
            if index < original.nactuator and classify_actuator(original, index) != actuator.law:
                raise UserError(
                    f"the actuator {name!r} is disabled, because another entry actuates its joint "
                    f"{actuator.joint!r}; remove it from `names`"
                )
    return RobotModel(mj_spec, model, home, actuators)


def list_obstacle_bodies(name: str, object_config: ObjectConfig) -> list[str]:
    """Return the names of the mocap bodies of an arena object; none unless it has a `height`."""
    count = object_config.count if object_config.height else 0
    return [f"{name}.{index}" for index in range(count)]


def _add_site(mj_spec: mujoco.MjSpec, model: mujoco.MjModel, name: str, site: SiteConfig) -> None:
    if urdf.is_urdf_model(model):
        urdf.add_link_site(mj_spec, model, name, site.body, site.at).size = _SITE_SIZE
        return
    if name in list_names(model, "site"):
        raise UserError("the model already has a site with this name")
    find_index(model, "body", site.body)
    mj_spec.body(site.body).add_site(name=name, pos=site.at, size=_SITE_SIZE)


def _build_home_qpos(model: mujoco.MjModel, pose: Mapping[str, float]) -> Floats:
    home: Floats = model.qpos0.copy()
    columns = get_qpos_columns(model, list(range(model.njnt)))
    scalar_joints = list_scalar_joint_names(model)
    for label, value in expand_mapping("joint", pose, columns, scalar_joints).items():
        column = columns[label]
        home[column] = value
        joint = np.flatnonzero(model.jnt_qposadr <= column)[-1]
        if is_outside_range(model, int(joint), value):
            low, high = model.jnt_range[joint]
            raise UserError(f"{label}: {value:g} is outside its range, [{low:g}, {high:g}]")
    mujoco.mj_normalizeQuat(model, home)
    return home


def _set_physics(mj_spec: mujoco.MjSpec, model: mujoco.MjModel, physics: PhysicsConfig) -> None:
    if physics.timestep:
        mj_spec.option.timestep = physics.timestep
    if physics.integrator:
        integrator = getattr(mujoco.mjtIntegrator, f"mjINT_{physics.integrator.upper()}")
        mj_spec.option.integrator = integrator
    if physics.armature:
        for joint in mj_spec.joints:
            if joint.type == mujoco.mjtJoint.mjJNT_HINGE and not joint.armature:
                joint.armature = physics.armature
    if physics.floor is not None:
        _add_collision_geom(
            mj_spec.worldbody,
            name="floor" if mj_spec.geom("floor") is None else "added floor",
            type=mujoco.mjtGeom.mjGEOM_PLANE,
            size=[0, 0, 1],
            pos=[0, 0, physics.floor],
            rgba=[0.8, 0.8, 0.8, 1],
        )
    if physics.gravity_compensation:
        free_bodies = model.jnt_bodyid[model.jnt_type == FREE]
        if find_root_body(model) in free_bodies:
            raise UserError("physics.gravity_compensation: not supported for a floating base")
        for body in mj_spec.bodies[1:]:
            if model.body_rootid[body.id] not in free_bodies:
                body.gravcomp = 1
                # The compensation then counts as actuator torque, as it does on a real arm.
                for joint in body.joints:
                    joint.actgravcomp = True


def _add_obstacles(mj_spec: mujoco.MjSpec, name: str, object_config: ObjectConfig) -> None:
    if object_config.height is None:
        return
    if object_config.body or not object_config.radius:
        raise UserError("an object with a `height` needs a `radius`, and no `body`")
    for body_name in list_obstacle_bodies(name, object_config):
        with convert_compile_errors():
            body = mj_spec.worldbody.add_body(name=body_name, mocap=True)
        _add_collision_geom(
            body,
            type=mujoco.mjtGeom.mjGEOM_CYLINDER,
            size=[object_config.radius, object_config.height / 2, 0],
            pos=[0, 0, object_config.height / 2],
            rgba=[0.35, 0.4, 0.5, 1],
        )


def _add_collision_geom(body: mujoco.MjsBody, **attributes: object) -> None:
    """Add a geom that collides with every collision group."""
    body.add_geom(contype=_ALL_GROUPS, conaffinity=_ALL_GROUPS, group=0, **attributes)


@contextmanager
def convert_compile_errors() -> Iterator[None]:
    """Convert MuJoCo's compile errors to `UserError`, and suppress its deprecation warnings."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*deprecated")
            yield
    except ValueError as error:
        raise UserError(" ".join(str(error).split())) from None
