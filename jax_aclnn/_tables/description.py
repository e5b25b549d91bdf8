"""A `TableSet` as JSON. This is a stored format: `docs/tables.md` describes it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_aclnn._tables.layout import FORMATS
from jax_aclnn._tables.specs import Feature, Table

_LONGEST_TEXT = 2**26


def to_json(
    tables: Mapping[str, Table], features: Mapping[str, Feature], row_multiple: int, format: int
) -> str:
    # Lists, because a tool that sorts the keys of an object must not reorder the features.
    return json.dumps(
        {
            "format": format,
            "row_multiple": row_multiple,
            "tables": [
                {
                    "name": name,
                    "rows": t.rows,
                    "width": t.width,
                    "dtype": np.dtype(t.dtype).name,
                    "group": t.group,
                }
                for name, t in tables.items()
            ],
            "features": [
                {"name": name, "table": f.table, "mode": f.mode, "out_of_range": f.out_of_range}
                for name, f in features.items()
            ],
        },
        indent=1,
    )


def from_json(text: str | bytes) -> dict[str, Any]:
    """The arguments of `TableSet`."""
    op = "TableSet.from_json"
    try:
        if len(text) > _LONGEST_TEXT:
            raise ValueError(f"it is longer than the limit of {_LONGEST_TEXT} characters")
        saved = json.loads(text)
        if saved["format"] in FORMATS:
            return {
                "tables": _by_name(saved["tables"], Table),
                "features": _by_name(saved["features"], Feature),
                "row_multiple": saved["row_multiple"],
                "format": saved["format"],
            }
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        fault = "it is nested too deeply" if isinstance(error, RecursionError) else repr(error)
        raise ValueError(
            f"{op}: this is not the text of a TableSet's to_json: {fault:.300}"
        ) from None
    raise ValueError(
        f"{op}: the text has format {saved['format']!r:.30}, and this release reads formats up to "
        f"{FORMATS[-1]}. Upgrade jax_aclnn."
    )


def _by_name(entries: list[dict[str, Any]], kind: type) -> dict[str, Any]:
    named = {}
    for entry in entries:
        if (name := entry.pop("name")) in named:
            raise ValueError(f"it has {name!r} twice")
        named[name] = kind(**entry)
    return named
