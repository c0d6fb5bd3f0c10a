"""The XML elements of a URDF file, for the data that MuJoCo's parser discards."""

from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from safe_agent_deploy.core.arrays import Floats
from safe_agent_deploy.core.errors import UserError, quote_value
from safe_agent_sim.mjcf.size_limits import MAX_ELEMENT_COUNT, MAX_ELEMENT_DEPTH, read_xml
from safe_agent_sim.mjcf.tokenizer import iterate_tags, parse_attributes

URDF_SUFFIXES = (".urdf", ".URDF", ".xml")
"""The suffixes of a file that may be URDF."""


def read_urdf_document(path: Path) -> Element | None:
    """Return the `<robot>` element of the file at `path`, or None if it is not a URDF file."""
    if path.suffix not in URDF_SUFFIXES or not path.is_file():
        return None
    try:
        content = read_xml(path)
    except OSError as error:
        raise UserError(f"cannot read the model: {error}") from None
    stack, element_count = [Element("")], 0
    for tag, is_end_tag, markup in iterate_tags(content):
        if element_count == 0 and tag.lower() != "robot":
            return None
        if not is_end_tag:
            stack.append(SubElement(stack[-1], tag, dict(parse_attributes(markup))))
            element_count += 1
        if (is_end_tag or markup.endswith(b"/")) and len(stack) > 1:
            stack.pop()
        if element_count > MAX_ELEMENT_COUNT or len(stack) > MAX_ELEMENT_DEPTH:
            raise UserError(
                f"{path.name} has more than {MAX_ELEMENT_COUNT:,} elements, "
                f"or elements nested more than {MAX_ELEMENT_DEPTH:,} deep"
            )
    return next(iter(stack[0]), None)


def get_attribute(parent: Element, xpath: str, key: str) -> str:
    """Return the attribute `key` of the first element at `xpath`, or "" if there is none."""
    element = parent.find(xpath)
    return "" if element is None else element.get(key, "")


def parse_vector(parent: Element, xpath: str, key: str, default: list[float]) -> Floats:
    """Parse the attribute `key` at `xpath` as `len(default)` numbers; `default` if it is absent."""
    text = get_attribute(parent, xpath, key)
    try:
        return np.array(text.split() or default, dtype=float).reshape(len(default))
    except ValueError:
        raise UserError(
            f"<{xpath} {key}>: expected {len(default)} number(s), got {quote_value(text)}"
        ) from None
