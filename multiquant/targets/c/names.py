"""Users' names in C: as identifiers, in comments, and in an #include."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping

from ..._base import InvalidValue

_OWN_FUNCTIONS = ("run", "reset", "self_test")
# The headers that the two files include, themselves or through the C library's.
_SYSTEM_HEADERS = ("stdint", "string", "strings", "stddef", "features", "newlib", "arm_mve")


def identifier(text: str) -> str:
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[a-z0-9]+", plain.lower()))


def prefix_for(stem: str) -> str:
    """What each public name starts with."""
    if not stem.isprintable() or re.search(r"""["'\\]|\?\?""", stem) or stem.lower() in _SYSTEM_HEADERS:
        raise InvalidValue(f"C code cannot include a header called {stem + '.h'!r}. Use a name such as 'net.c'.")
    name = identifier(stem)
    return name if name[:1].isalpha() else f"net_{name}".rstrip("_")


def port_names(prefix: str, names: Mapping[str, str], taken: str) -> dict[str, str]:
    """By default name, each port's function. `taken` is the C text with which none may share a name."""
    found = {default: identifier(name) or identifier(default) for default, name in names.items()}
    counts = Counter([*found.values(), *_OWN_FUNCTIONS])
    for default, name in found.items():
        if counts[name] > 1 or re.search(rf"\b{prefix}_{name}\b", taken) or name == "t":  # as in size_t
            others = [repr(names[key]) for key, other in found.items() if other == name and key != default]
            raise InvalidValue(
                f"{names[default]!r} would be {prefix}_{name} in C, as {[*others, 'a part of the code'][0]} is. "
                f"Give {default!r} another name in names."
            )
    return {default: f"{prefix}_{name}" for default, name in found.items()}


def comment(text: str) -> str:
    """Characters that could end the comment, or make a trigraph, are escaped as those outside ASCII are."""
    escaped = text.encode("unicode_escape").decode()
    return "/* " + re.sub(r"[*?]", lambda found: f"\\x{ord(found[0]):x}", escaped) + " */"
