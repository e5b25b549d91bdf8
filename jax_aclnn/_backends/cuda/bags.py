"""The handlers of `embedding_bag` and its derivatives. See `cpp/args/bag.h`."""

import math

from jax import Array

from jax_aclnn._backends.cuda.launch import Launcher, scratch
from jax_aclnn._backends.cuda.rows import TableShape, add_to_table
from jax_aclnn._backends.cuda.runs import key_dtype
from jax_aclnn._core.backend import Call


class _Bags:
    """Counts are for one group."""

    def __init__(self, call: Call, rows: Array):
        table, ids = TableShape(call), call.array("ids")
        self.launch = Launcher.for_rows(call.op, table.groups, table.width, rows.dtype.itemsize)
        self.bound, self.length = table.bound, ids.shape[-1]
        self.ids = ids.size // table.groups
        lists = self.ids // self.length
        offsets = call.operands["offsets"]
        bags = 1 if offsets is None else call.array("offsets").shape[-1] - 1
        self.bags = lists * bags
        self.fields = {
            "ids": ids,
            "offsets": offsets,
            "bound": table.bound,
            "padding": call.number("padding"),
            "lists": lists,
            "length": self.length,
            "bags": bags,
        }


def embedding_bag(call: Call) -> list[Array]:
    bags, mode = _Bags(call, call.array("table")), str(call.attributes["mode"])
    results = [call.results[0]._replace(name="positions")] if mode == "argmax" else call.results
    job = f"PoolBags<BagMode::k{mode.title()}>"
    return bags.launch(job, bags.bags, {**call.operands, **bags.fields}, results)


def quantized_bag(call: Call) -> list[Array]:
    """A thread takes up to one 32-bit word of codes."""
    bags = _Bags(call, call.array("table"))
    bits, width = call.number("bits"), call.results[0].shape[-1]
    lanes = math.gcd(width, 32 // bits)
    launch = Launcher(call.op, bags.launch.groups, width // lanes, lanes)
    fields = {**bags.fields, "codes": call.array("table"), "weights": call.operands["weights"]}
    job = f"PoolBags<BagMode::k{str(call.attributes['mode']).title()},{bits}>"
    return launch(job, bags.bags, fields, call.results)


def embedding_bag_dots(call: Call) -> list[Array]:
    bags = _Bags(call, call.array("table"))
    fields = {**call.operands, **bags.fields, "row_chunks": bags.launch.chunks}
    return bags.launch.one_thread_each()("DotBags", bags.ids, fields, call.results)


def embedding_bag_backward(call: Call) -> list[Array]:
    bags = _Bags(call, call.array("pooled"))
    launch, fields = Launcher(call.op, bags.launch.groups), bags.fields
    shape = launch.groups, bags.ids
    listed = [scratch("keys", *shape, dtype=key_dtype(bags.bound))]
    listed.append(scratch("sources", *shape, dtype="int32"))
    if call.attributes["mode"] == "mean":
        shares = scratch("shares", launch.groups, bags.bags)
        fields = {**fields, "shares": launch("ShareBags", bags.bags, fields, [shares])[0]}
        listed.append(scratch("scales", *shape))
    keys, sources, *scales = launch("ListTerms", bags.ids, fields, listed)
    terms = {
        "rows": call.array("pooled"),
        "source_rows": bags.bags,
        "sources": sources,
        "scales": scales[0] if scales else call.operands["weights"],
        "positions": call.operands["positions"],
        "list_length": bags.length,
    }
    return add_to_table(call, keys, terms)
