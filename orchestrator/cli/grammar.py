"""KEY=VALUE arguments: Hydra's grammar, widened so that ordinary names and paths need no quotes."""

import re
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from orchestrator.errors import InputError

# These name files and columns. Their values are taken as typed, whatever they mean to Hydra's grammar.
PATHS = ("output_dir", "resume", "run", "output", "tracking.uri", "tracking.experiment", "predict.pretrained")
FOLDERS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
INTERPOLATED = (*PATHS, "data.path", "data.test_path", *FOLDERS)
# As arguments of a data `_target_`, these have Hydra's types.
LITERAL_FOR_TABLES = ("data.delimiter", "data.encoding", "data.split_by_time", "data.split_by_group")
LITERAL = (*INTERPOLATED, "data.target", "data.route_by", "data.sheet", *LITERAL_FOR_TABLES)
NAME_LISTS = ("data.ignore", "data.categorical")

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_CALL = r"\s*[a-z_]+\(.*"  # meant as one of Hydra's functions, so quoting it would hide a mistake


def pair(argument: str) -> tuple[str, str]:
    key, equals, value = argument.lstrip("+").partition("=")
    if not equals:
        raise InputError(f"Expected KEY=VALUE, but got {argument!r}. See --help.")
    return key, value


def unquoted(value: str) -> str | None:
    found = re.fullmatch(r"""(['"])(.*)\1""", value)
    return found[2] if found else None if value in ("null", "") else value


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def items(text: str) -> list[str]:
    """Split at the commas that are outside brackets and outside an item's quotes."""
    found, depth = [""], 0
    for token in re.findall(rf"(?:^|(?<=[,\[]))\s*(?:{_QUOTED})|\\.|.", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and depth <= 0:
            found.append("")
        else:
            found[-1] += token
    return found


def _parse(key: str, value: str) -> Override | str:
    """Or the reason why not."""
    try:
        return OverridesParser.create().parse_override(f"{key}={value}")
    except (HydraException, RecursionError) as error:
        return str(error).partition("\nSee https")[0].strip().splitlines()[-1]


def _with_quotes(value: str, in_list: bool = False) -> str:
    """Quotes around each part that the grammar rejects."""
    if not isinstance(_parse("key", f"[{value}]" if in_list else value), str):
        return value
    parts, text = items(value), value.strip()
    if len(parts) > 1:
        return ",".join(_with_quotes(part, in_list) for part in parts)
    if text.startswith("[") and text.endswith("]") and text.count("[") < 50:
        return f"[{_with_quotes(text[1:-1], in_list=True)}]"
    is_malformed = text.startswith(("[", "{", "'", '"')) or (not in_list and re.fullmatch(_CALL, text))
    return value if is_malformed else quoted(text)


def for_hydra(key: str, value: str) -> str:
    """The value in a form that Hydra parses, if there is one."""
    return value if key in LITERAL else _with_quotes(value)


def parsed(key: str, value: str) -> Override:
    found = _parse(key, _with_quotes(value))
    if isinstance(found, str):
        example = f"{key}={quoted(value)}".replace('"', '\\"').replace("$", "\\$")
        raise InputError(f'Could not understand {key}={value}: {found}. If the value is text, write "{example}".')
    return found


def names(value: str, as_hydra_read_it: Any) -> Any:
    """A list of columns as it was typed: to Hydra, 007, 1.50 and null are not names."""
    if "${" in value or "\\" in value or value.strip() in ("", "null", "[]"):
        return as_hydra_read_it
    text = value.strip()
    listed = items(text[1:-1]) if text.startswith("[") and text.endswith("]") else [text]
    return [unquoted(item.strip()) or item.strip() for item in listed if item.strip()]
