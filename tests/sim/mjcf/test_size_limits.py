"""A small model file that expands without bound is rejected before MuJoCo parses it."""

import tracemalloc
import zipfile

import mujoco
import pytest

from safe_agent_deploy.core.errors import UserError
from safe_agent_sim.model.builder import read_model

GEOM = '<geom size="1"/>'


def build_model(bodies="", sections=""):
    return f"<mujoco><worldbody>{bodies}</worldbody>{sections}</mujoco>"


def replicate(content, *counts):
    for count in counts:
        content = f'<replicate count="{count}" offset="3 0 0">{content}</replicate>'
    return content


def write_files(directory, files):
    """Return the path of the first file."""
    files = {"robot.xml": files} if isinstance(files, str) else files
    for name, text in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
    return directory / next(iter(files))


def build_asset_model(asset):
    return build_model(sections=f"<asset>{asset}</asset>")


def build_included_files(count):
    return {
        "model.xml": build_model(replicate('<include file="parts/outer.xml"/>', count)),
        "parts/outer.xml": '<mujocoinclude><include file="inner.xml"/></mujocoinclude>',
        "parts/inner.xml": f"<mujocoinclude>{replicate(GEOM, count)}</mujocoinclude>",
    }


def build_attached_files(count):
    return {
        "model.xml": build_model(
            replicate('<attach model="MuJoCo Model" body="part" prefix="a"/>', count),
            '<asset><model file="parts/child.xml"/></asset>',
        ),
        "parts/child.xml": build_model(f'<body name="part">{replicate(GEOM, count)}</body>'),
    }


def build_self_attachments(count):
    attachments = "".join(f'<attach body="root" prefix="p{index}"/>' for index in range(count))
    return build_model(f'<body name="root">{GEOM}{attachments}</body>')


NESTED = replicate(GEOM, *[10] * 9)
OVERSIZED = {
    "nested replicate": build_model(NESTED),
    "lenient XML": build_model(f"<!-- a -- b --><site name='>&'/>{NESTED}"),
    "character reference": build_model(replicate(GEOM, "&#49;000000")),
    "include": build_included_files(1000),
    "attach": build_attached_files(1000),
    "self-attach": build_self_attachments(40),
    "unattached models": {
        f"{level}.xml": build_asset_model(
            "".join(f'<model name="m{i}" file="{level + 1}.xml"/>' for i in range(10) if level < 9)
        )
        for level in range(10)
    },
    "replicated sensors": build_model(
        replicate('<site name="site"/>', 5000),
        "<sensor>" + '<gyro site="site"/>' * 500 + "</sensor>",
    ),
    "self-attached sensors": build_self_attachments(12).replace(
        "</mujoco>", "<sensor>" + '<subtreecom body="root"/>' * 500 + "</sensor></mujoco>"
    ),
    "replicated name": build_model(replicate(f'<site name="{"a" * 10**5}"/>', 50_000)),
    "flexcomp": build_model('<flexcomp name="f" type="grid" count="999 999 999" dim="3"/>'),
    "hfield": build_asset_model('<hfield name="h" nrow="40000" ncol="40000" size="1 1 1 1"/>'),
    "texture": build_asset_model('<texture name="t" builtin="flat" width="10000"/>'),
    "mesh": build_asset_model('<mesh name="m" builtin="supersphere" params="20000 1 1"/>'),
    "numeric": build_model(sections='<custom><numeric name="n" size="2000000000"/></custom>'),
    "history": build_model(sections='<sensor><clock nsample="1000000000"/></sensor>'),
    "memory": build_model(sections='<size memory="1T"/>'),
    "keyframes": build_model(sections='<size nkey="100000000"/>'),
    "user data": build_model(sections='<size nuserdata="2000000000"/>'),
    "user parameters": build_model(replicate(GEOM, 1000), '<size nuser_geom="1000000"/>'),
}


@pytest.fixture
def parser_disabled(monkeypatch):
    monkeypatch.setattr(mujoco.MjSpec, "from_file", lambda _: pytest.fail("MuJoCo parsed the file"))


@pytest.mark.parametrize("case", OVERSIZED)
def test_oversized_model_is_rejected_before_parsing(tmp_path, parser_disabled, case):
    path = write_files(tmp_path, OVERSIZED[case])
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"100,000 elements|1 GiB|16 GiB"):
            read_model(path)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "mjcf",
    [build_model('<include file="robot.xml"/>'), build_asset_model('<model file="robot.xml"/>')],
)
def test_circular_reference_is_rejected(tmp_path, parser_disabled, mjcf):
    with pytest.raises(UserError, match="circular"):
        read_model(write_files(tmp_path, mjcf))


def test_long_or_deep_xml_is_rejected(tmp_path, parser_disabled, monkeypatch):
    path = write_files(tmp_path, build_model("<body>" * 2000 + "</body>" * 2000))
    with pytest.raises(UserError, match="nested more than 1,000 deep"):
        read_model(path)
    monkeypatch.setattr("safe_agent_sim.mjcf.size_limits.MAX_XML_BYTES", 1000)
    with pytest.raises(UserError, match="MiB of XML"):
        read_model(path)


def write_archive(directory, files):
    with zipfile.ZipFile(directory / "robot.mjz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return directory / "robot.mjz"


def test_oversized_archive_is_rejected(tmp_path, parser_disabled, monkeypatch):
    with pytest.raises(UserError, match="100,000 elements"):
        read_model(write_archive(tmp_path, build_included_files(1000)))
    monkeypatch.setattr("safe_agent_sim.mjcf.size_limits.MAX_DATA_BYTES", 10**6)
    with pytest.raises(UserError, match="archive members"):
        read_model(write_archive(tmp_path, {"model.xml": build_model(), "a.stl": bytes(10**6)}))


@pytest.mark.parametrize(
    ("files", "geom_count"),
    [
        (build_model(replicate(GEOM, 10, 10, 10)), 1000),
        (build_model(f"<!-- a -- {NESTED} --><geom name='>&' size='1'/>"), 1),
        (build_included_files(5), 25),
        (build_attached_files(5), 25),
        (build_self_attachments(3), 8),
        (build_model(GEOM, '<size memory="1G" nkey="100" nuser_geom="10"/>'), 1),
    ],
    ids=["replicate", "lenient XML", "include", "attach", "self-attach", "size"],
)
def test_model_within_limits_loads(tmp_path, files, geom_count):
    assert read_model(write_files(tmp_path, files))[1].ngeom == geom_count


def test_archive_within_limits_loads(tmp_path):
    assert read_model(write_archive(tmp_path, build_included_files(5)))[1].ngeom == 25
