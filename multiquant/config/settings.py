"""The check of a single setting, which `Config` and its file readers share."""

from typing import Any

from .._base import Error, checks
from ..quant.spec import ROLES, Spec, scheme_of

KEYS = (*ROLES, "delay")
_LONGEST_DELAY = 2**62


def checked(key: str, value: Any, place: str) -> Any:
    """Validate one setting. Returns a delay as an int, a spec as a `Spec`, and a custom quantizer unchanged."""
    if key.endswith("delay"):
        return checks.whole(value, f"The {key} of {place}", 0, _LONGEST_DELAY)
    if callable(value):
        return value
    try:
        spec = Spec.parse(value)
        scheme_of(spec, key)
    except Error as error:
        raise type(error)(f"In the {key} of {place}: {error}") from None
    return spec
