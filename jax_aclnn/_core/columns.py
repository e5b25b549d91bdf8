"""Recognises the columns of pandas, Arrow and polars, without importing those libraries."""

import sys
from typing import Any


def is_from(library: str, x: Any, *kinds: str) -> bool:
    """A library that has not been imported cannot have made `x`."""
    module = sys.modules.get(library)
    return module is not None and isinstance(x, tuple(getattr(module, kind) for kind in kinds))


def is_null(item: Any) -> bool:
    """None, NaN, or pandas's NA."""
    missing = getattr(sys.modules.get("pandas"), "NA", None)
    return item is None or item is missing or (isinstance(item, float) and item != item)
