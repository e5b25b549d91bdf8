"""A `TableSet` as JSON. This is a stored format: `docs/tables.md` describes it."""

import json
from collections.abc import Mapping

import numpy as np

from jax_aclnn._tables.specs import Feature, Table

_FORMAT = 1


def to_json(tables: Mapping[str, Table], features: Mapping[str, Feature], row_multiple: int) -> str:
    # Lists, because a tool that sorts the keys of an object must not reorder the features.
    return json.dumps(
        {
            "format": _FORMAT,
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


def from_json(text: str | bytes) -> tuple[dict[str, Table], dict[str, Feature], int]:
    op = "TableSet.from_json"
    try:
        saved = json.loads(text)
        if saved["format"] == _FORMAT:
            tables = {each.pop("name"): Table(**each) for each in saved["tables"]}
            features = {each.pop("name"): Feature(**each) for each in saved["features"]}
            return tables, features, saved["row_multiple"]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{op}: this is not the text of a TableSet's to_json: {error!r}") from None
    raise ValueError(
        f"{op}: the text has format {saved['format']!r}, and this release reads format {_FORMAT}. "
        "Upgrade jax_aclnn."
    )
