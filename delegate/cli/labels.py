"""Reads a file of class names."""

import json
import re
from pathlib import Path

from delegate.errors import InputError

NUMBERED = re.compile(r"(\d+)(?:\s*[:,;]\s*|\.?\s+)(.*)")


def read_labels(path: Path) -> dict[int, str]:
    """One name a line, by position, unless each line starts with its own index."""
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text; save it as UTF-8") from None
    lines = [line.strip() for line in text.rstrip().splitlines()]
    if not lines:
        raise InputError(f"{path} has no labels")
    matches = [NUMBERED.fullmatch(line) for line in lines if line]
    numbered = {int(match[1]): match[2] for match in matches if match}
    # Names may start with numbers too, as "20 km/h" does. Indices start at the beginning.
    if len(numbered) == len(matches) and min(numbered) <= 1:
        return numbered
    return dict(enumerate(lines))
