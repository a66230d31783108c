"""Regular expressions from a config. With `re`, a short one can run for years."""

import functools
import re
from typing import Annotated

from pydantic import StringConstraints, TypeAdapter, ValidationError


def search(pattern: str, name: str) -> bool | None:
    """Whether `pattern` matches in `name`; None if it needs backtracking, and so is not run.

    One that is invalid matches nothing, as it does for the producers.
    """
    matcher = _compiled(pattern)
    if not isinstance(matcher, TypeAdapter):
        return matcher
    try:
        matcher.validate_python(name)
    except ValidationError:
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _compiled(pattern: str) -> TypeAdapter[str] | bool | None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    try:
        # pydantic's engine takes time in proportion to the text.
        return TypeAdapter(Annotated[str, StringConstraints(pattern=pattern)])
    except Exception:  # its SchemaError is not exported
        return None
