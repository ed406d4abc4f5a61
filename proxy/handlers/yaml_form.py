"""An answer in JSON, written again as YAML."""

import asyncio
import re

import msgspec
import yaml

from proxy.http.call import JSON

YAML = JSON | {"Content-Type": "application/yaml"}


class _Dumper(yaml.CSafeDumper):
    """Also quotes the text that only other parsers, such as Go's, would read as a boolean or a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"[yYnN]\Z"), [*"yYnN"])
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(?:[0-9_.]+(?:[eE][-+_0-9]+)?|0_*[bBoOxX][-+0-9a-fA-F_]+)\Z"),
    [*"-+.0123456789"],
)


async def as_yaml(body: bytes) -> bytes:
    """YAML is slow to write, so other requests run after each item of a list."""
    parts = []
    for key, value in sorted(msgspec.json.decode(body, type=dict[str, msgspec.Raw]).items()):
        is_list = key in ("items", "rows") and memoryview(value)[0] == ord("[")
        if is_list and (items := msgspec.json.decode(value, type=list[msgspec.Raw])):
            parts.append(f"{key}:\n".encode())
            for item in items:
                parts.append(_dump([msgspec.json.decode(item)]))
                await asyncio.sleep(0)
        else:
            parts.append(_dump({key: msgspec.json.decode(value)}))
    return b"".join(parts)


def _dump(document: object) -> bytes:
    return yaml.dump(document, Dumper=_Dumper, allow_unicode=True, encoding="utf-8")
