"""The handlers `sparse_merge`, `sparse_add` and `sparse_step`. See `cpp/args/sparse.h`."""

import math

from jax import Array

from jax_aclnn._backends.cuda.launch import Launcher, scratch
from jax_aclnn._backends.cuda.runs import keys_of, sorted_terms
from jax_aclnn._core.backend import Call

_TERMS = ("rows", "sources", "scales")
_NOT_OF_THE_RULE = ("ids", *_TERMS, "factor", "decay", "table", "merged", "steps", "firsts")
_PRECISIONS = ("full", "bfloat16", "float16")  # The order is that of C++'s `Precision`.


def step_rows(call: Call) -> list[Array]:
    """The three differ only in their rule, and in the results that they ask for."""
    axis, bound, rows = call.number("axis"), call.number("bound"), call.array("rows")
    groups, width = math.prod(rows.shape[:axis]), math.prod(rows.shape[axis + 1 :])
    launch = Launcher.for_rows(call.op, groups, width, rows.dtype.itemsize)
    keys = keys_of(call.array("ids").reshape(groups, -1), bound)
    count, source_rows = keys.shape[1], rows.shape[axis]
    terms = {name: call.operands[name] for name in _TERMS} | {"source_rows": source_rows}
    if call.operands["sources"] is None and count != source_rows:
        terms["repeat"] = count // source_rows
    gradient = {**sorted_terms(launch, keys, bound, terms), "factor": call.operands["factor"]}
    gradient["precision"] = _PRECISIONS.index(call.attributes["precision"])

    rule = str(call.attributes.get("rule", "no_rule")).title().replace("_", "")
    written = [result.name for result in call.results]

    def field(name: str) -> str:
        if name not in _NOT_OF_THE_RULE:
            kind = "State" if name in written else "Setting"
            return f'{kind.lower()}s[{kind}<{rule}>("{name}")]'
        renamed = {"steps": "merged", "table": "table" if name in written else "old_table"}
        return renamed.get(name, name)

    fields = gradient | {
        field(name): x for name, x in call.present() if name not in ("ids", "tables")
    }
    fields["step_precision"] = _PRECISIONS.index(call.attributes.get("step_precision", "full"))
    for state in (call.array(name) for name in written if name not in _NOT_OF_THE_RULE):
        if state.size == groups * bound and launch.chunks > 1:
            measures = [scratch("measures", groups, count, launch.chunks + 1)]
            (fields["measures"],) = launch(
                "MeasureRows", count, gradient | {"state": state}, measures
            )
    results = [result._replace(name=field(result.name)) for result in call.results]
    return launch(f"StepRows<{rule}>", count, fields, results)
