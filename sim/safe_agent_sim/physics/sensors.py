"""The unit and frame of each kind of MuJoCo sensor, and what a real robot needs to supply it."""

import mujoco

from safe_agent_deploy.core.frames import JOINT, WORLD
from safe_agent_sim.model.naming import list_names

REQUIRES_TRACKING = "external tracking, or an estimator"
REQUIRES_ESTIMATOR = "an estimator, such as odometry"
SIMULATION_ONLY = "available only in simulation"
_SENSOR_UNITS = {
    "N": "TOUCH FORCE",
    "N·m": "TORQUE",
    "N·m or N": "ACTUATORFRC JOINTACTFRC TENDONACTFRC JOINTLIMITFRC TENDONLIMITFRC",
    "m": "RANGEFINDER TENDONPOS FRAMEPOS SUBTREECOM GEOMDIST GEOMFROMTO",
    "rad or m": "JOINTPOS ACTUATORPOS JOINTLIMITPOS TENDONLIMITPOS",
    "m/s": "VELOCIMETER TENDONVEL FRAMELINVEL SUBTREELINVEL",
    "rad/s": "GYRO BALLANGVEL FRAMEANGVEL",
    "rad/s or m/s": "JOINTVEL ACTUATORVEL JOINTLIMITVEL TENDONLIMITVEL",
    "m/s²": "ACCELEROMETER FRAMELINACC",
    "rad/s²": "FRAMEANGACC",
    "s": "CLOCK",
}
_SENSOR_REQUIREMENTS = {
    REQUIRES_ESTIMATOR: "VELOCIMETER FRAMELINVEL SUBTREELINVEL SUBTREEANGMOM",
    REQUIRES_TRACKING: "FRAMEPOS SUBTREECOM INSIDESITE GEOMDIST GEOMNORMAL GEOMFROMTO",
    SIMULATION_ONLY: "CONTACT E_POTENTIAL E_KINETIC JOINTLIMITFRC TENDONLIMITFRC",
}
_OBJECT_FRAME_SENSORS = "ACCELEROMETER VELOCIMETER GYRO FORCE TORQUE MAGNETOMETER RANGEFINDER TOUCH"
_OBJECT_TYPES = {
    int(mujoco.mjtObj.mjOBJ_BODY): "body",
    int(mujoco.mjtObj.mjOBJ_XBODY): "body",
    int(mujoco.mjtObj.mjOBJ_GEOM): "geom",
    int(mujoco.mjtObj.mjOBJ_SITE): "site",
    int(mujoco.mjtObj.mjOBJ_CAMERA): "camera",
}


def get_sensor_type(model: mujoco.MjModel, sensor: int) -> str:
    """Return the sensor's `mjtSensor` name without its prefix, such as "GYRO"."""
    return str(mujoco.mjtSensor(model.sensor_type[sensor]).name.removeprefix("mjSENS_"))


def get_sensor_frame(model: mujoco.MjModel, sensor: int) -> str:
    """Return the frame of the sensor's values, or "" for one without, such as a clock."""
    kind, object_id = get_sensor_type(model, sensor), model.sensor_objid[sensor]
    if kind in _OBJECT_FRAME_SENSORS.split():
        return _format_object(model, model.sensor_objtype[sensor], object_id)
    if kind == "BALLANGVEL":
        return _format_object(model, mujoco.mjtObj.mjOBJ_XBODY, model.jnt_bodyid[object_id])
    if kind.startswith("FRAME") and model.sensor_refid[sensor] >= 0:
        return _format_object(model, model.sensor_reftype[sensor], model.sensor_refid[sensor])
    if kind.startswith(("FRAME", "SUBTREE", "GEOM")):
        return WORLD
    return JOINT if kind.startswith(("JOINT", "BALL", "TENDON", "ACTUATOR")) else ""


def _format_object(model: mujoco.MjModel, object_type: int, object_id: int) -> str:
    kind = _OBJECT_TYPES[int(object_type)]
    return f"{kind} {list_names(model, kind)[object_id]}"


def get_sensor_unit_and_requirement(model: mujoco.MjModel, sensor: int) -> tuple[str, str]:
    """Return the sensor's unit, and what a real robot requires to measure it; "" for none."""
    kind = get_sensor_type(model, sensor)
    unit, requirement = (
        next((key for key, kinds in table.items() if kind in kinds.split()), "")
        for table in (_SENSOR_UNITS, _SENSOR_REQUIREMENTS)
    )
    return unit, requirement
