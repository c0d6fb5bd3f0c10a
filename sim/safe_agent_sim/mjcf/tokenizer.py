"""A lenient MJCF tokenizer, for the checks that run before MuJoCo parses a file.

MuJoCo accepts XML that a conforming parser rejects, such as `--` in a comment or a bare `&`.
"""

import html
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator

from safe_agent_deploy.core.errors import UserError

ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)

# Every alternative also matches up to the end of the input, so that the scan takes linear time.
_MARKUP = re.compile(
    rb"""<!--.*?(?:-->|\Z) | <!\[CDATA\[.*?(?:\]\]>|\Z) | <\?.*?(?:\?>|\Z) | <![^>]*+
    | <\s*+(?P<end>/?)(?P<tag>[^\s/>"']*+)(?P<attributes>(?:[^>"']++|"[^"]*+"?|'[^']*+'?)*+)""",
    re.DOTALL | re.VERBOSE,
)
_ATTRIBUTE = re.compile(rb"""([^\s="']++)(?:\s*+=\s*+("[^"]*+"|'[^']*+'))?""")
_ENTITY = re.compile(r"&(?:#[0-9]++|#x[0-9a-fA-F]++|amp|lt|gt|quot|apos);")


def iterate_tags(content: bytes) -> Iterator[tuple[str, bool, bytes]]:
    """Yield the name of each tag, whether it is an end tag, and its unparsed attributes."""
    for match in _MARKUP.finditer(content):
        if match["tag"]:
            yield os.fsdecode(match["tag"]), bool(match["end"]), match["attributes"]


def parse_attributes(markup: bytes) -> Iterator[tuple[str, str]]:
    """Yield the name and value of each attribute. A value ends at NUL, as it does for MuJoCo."""
    for name, quoted in _ATTRIBUTE.findall(markup):
        value = os.fsdecode(quoted[1:-1]).replace("\r\n", "\n").replace("\r", "\n")
        yield os.fsdecode(name), _ENTITY.sub(_decode_entity, value).partition("\0")[0]


def _decode_entity(match: re.Match[str]) -> str:
    if not match[0].startswith("&#"):
        return html.unescape(match[0])
    digits = match[0].strip("&#x;").lstrip("0")[:9] or "0"
    code_point = int(digits, 16 if match[0].startswith("&#x") else 10)
    if code_point > sys.maxunicode or 0xD800 <= code_point <= 0xDFFF:
        raise UserError(f"an attribute holds the invalid character reference {match[0][:20]}")
    return chr(code_point)
