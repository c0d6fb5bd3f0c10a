"""Builders of small URDF files and meshes."""

import io
import itertools
import struct
import zipfile

BOX = '<box size="0.1 0.1 0.1"/>'
LIMIT = '<limit lower="-1.5" upper="1.2" effort="20" velocity="3"/>'
TETRAHEDRON_FACES = [(0, 2, 1), (0, 1, 3), (0, 3, 2), (1, 2, 3)]
TETRAHEDRON_VERTICES = [(0, 0, 0), (0.1, 0, 0), (0, 0.1, 0), (0, 0, 0.1)]


def build_link(name, geometry=BOX, mass=1, moments=(0.01, 0.01, 0.01), center="0 0 0", extra=""):
    xx, yy, zz = moments
    origin = f'<origin xyz="{center}"/>'
    inertia = f'<inertia ixx="{xx}" iyy="{yy}" izz="{zz}" ixy="0" ixz="0" iyz="0"/>'
    inertial = f'<inertial>{origin}<mass value="{mass}"/>{inertia}</inertial>' if mass else ""
    collision = f"<collision>{origin}<geometry>{geometry}</geometry></collision>"
    return f'<link name="{name}">{inertial}{collision if geometry else ""}{extra}</link>'


def build_joint(parent, child, kind="revolute", xyz="0 0 0.3", rpy="0 0 0", extra=LIMIT):
    return (
        f'<joint name="{child}_joint" type="{kind}"><parent link="{parent}"/>'
        f'<child link="{child}"/><origin xyz="{xyz}" rpy="{rpy}"/>'
        f'<axis xyz="0 1 0"/>{extra}</joint>'
    )


def build_arm(geometry=BOX, **link_options):
    """Return two revolute joints on `base`, and `tool0` at 0.2 m along z, rotated 90° about x."""
    return [
        build_link("base"),
        build_link("upper"),
        build_link("lower", geometry, **link_options),
        '<link name="tool0"/>',
        build_joint("base", "upper"),
        build_joint("upper", "lower"),
        build_joint("lower", "tool0", "fixed", "0 0 0.2", "1.5707963267948966 0 0"),
    ]


def build_quadruped(direction=-1):
    """Return four two-joint limbs with neutral names, along `direction` times the z axis."""
    elements = ['<link name="base_link"/>', build_link("trunk", mass=5)]
    elements.append(build_joint("base_link", "trunk", "fixed", "0 0 0"))
    for index, (x, y) in enumerate(itertools.product([0.2, -0.2], [0.15, -0.15])):
        upper, lower, center = f"a{index}", f"b{index}", f"0 0 {0.1 * direction}"
        elements += [build_link(name, mass=0.3, center=center) for name in (upper, lower)]
        elements.append(build_joint("trunk", upper, xyz=f"{x} {y} 0"))
        elements.append(build_joint(upper, lower, xyz=f"0 0 {0.2 * direction}"))
    return elements


def build_mesh(reference):
    return f'<mesh filename="{reference}"/>'


def build_visual(geometry, extra=""):
    return f"<visual><geometry>{geometry}</geometry>{extra}</visual>"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_urdf(path, elements):
    return write_file(path, '<robot name="r">\n' + "\n".join(elements) + "\n</robot>\n")


def build_ascii_stl():
    facets = "".join(
        "facet normal 0 0 0\nouter loop\n"
        + "".join("vertex {} {} {}\n".format(*TETRAHEDRON_VERTICES[index]) for index in face)
        + "endloop\nendfacet\n"
        for face in TETRAHEDRON_FACES
    )
    return f"solid part\n{facets}endsolid part\n"


def build_binary_stl():
    triangles = [
        [value for index in face for value in TETRAHEDRON_VERTICES[index]]
        for face in TETRAHEDRON_FACES
    ]
    records = b"".join(struct.pack("<12x9f2x", *triangle) for triangle in triangles)
    return struct.pack("<80sI", b"solid part", len(triangles)) + records


def build_collada(instance_depth=0):
    """Return the tetrahedron in mm, 50 mm along x, instanced 2**`instance_depth` times."""
    positions = " ".join(str(1000 * value) for point in TETRAHEDRON_VERTICES for value in point)
    indices = " ".join(str(index) for face in TETRAHEDRON_FACES for index in face)
    nodes = '<node id="n0"><instance_geometry url="#g"/></node>' + "".join(
        f'<node id="n{level + 1}">' + 2 * f'<instance_node url="#n{level}"/>' + "</node>"
        for level in range(instance_depth)
    )
    return f"""<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<asset><unit meter="0.001" name="mm"/><up_axis>Y_UP</up_axis></asset>
<library_geometries><geometry id="g"><mesh>
<source id="s"><float_array id="a" count="12">{positions}</float_array><technique_common>
<accessor source="#a" count="4" stride="3"><param name="X" type="float"/>
<param name="Y" type="float"/><param name="Z" type="float"/></accessor></technique_common></source>
<vertices id="v"><input semantic="POSITION" source="#s"/></vertices>
<triangles count="4"><input semantic="VERTEX" source="#v" offset="0"/><p>{indices}</p></triangles>
</mesh></geometry></library_geometries>
<library_nodes>{nodes}</library_nodes>
<library_visual_scenes><visual_scene id="scene"><node id="top"><translate>50 0 0</translate>
<instance_node url="#n{instance_depth}"/></node></visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#scene"/></scene></COLLADA>"""


def build_collada_archive():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.dae", build_collada())
    return content.getvalue()
