"""The config files of a LightningCLI: reading them as editors save them, and putting tuned values in."""

from collections.abc import Iterator
from typing import Any

import chardet
import yaml

MOST_BYTES = 16 << 20
MOST_DEPTH = 100
_WRAPPERS = ("init_args", "dict_kwargs")  # where the arguments are, if a class is chosen by `class_path`
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]  # as `docs/cli.md` promises


def decoded(data: bytes) -> str:
    if len(data) > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES} bytes")
    encoding = chardet.detect(data.rstrip(b"\x1a"), max_bytes=MOST_BYTES, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise ValueError("it is not text in any of the encodings that are read")
    return data.decode(encoding).rstrip("\x1a")  # DOS ends a file with Ctrl-Z


def check_depth(text: str) -> None:
    depth = 0
    try:
        for event in yaml.parse(text):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH:
                raise ValueError(f"it is nested deeper than the limit of {MOST_DEPTH} levels")
    except yaml.YAMLError:
        return  # the parser proper reports this, or reads it as another format


def places_of(config: dict[str, Any], name: str, sections: tuple[str, ...]) -> list[tuple[dict[str, Any], str, str]]:
    """Where a setting is in a config: the dict, the key and the path. A key at the top may be linked to a section's."""
    parts = name.removeprefix("hparams.").split(".")
    found = [place for section in sections for place in _find(config.get(section), parts, section)]
    if "model" in sections and parts[-1] in config:
        found.append((config, parts[-1], parts[-1]))
    return found


def _find(node: Any, parts: list[str], path: str) -> Iterator[tuple[dict[str, Any], str, str]]:
    if not isinstance(node, dict):
        return
    for wrapper in _WRAPPERS:
        yield from _find(node.get(wrapper), parts, f"{path}.{wrapper}")
    if parts[0] in node and len(parts) == 1:
        yield node, parts[0], f"{path}.{parts[0]}"
    elif parts[0] in node:
        yield from _find(node[parts[0]], parts[1:], f"{path}.{parts[0]}")
