"""Anyone can call a handler through `jax.ffi.ffi_call`, so each checks its own buffers."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import RUN_TIME_ERRORS
from jax_aclnn import _native


def floats(*shape):
    return np.zeros(shape, np.float32)


def ints(*shape):
    return np.zeros(shape, np.int32)


@dataclasses.dataclass
class RawCall:
    operands: list  # Of (name, array), like the results.
    results: list
    attributes: dict

    def run(self, handler):
        names = {side: " ".join(name for name, _ in getattr(self, side)) for side in SIDES}
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for _, x in self.results]
        attributes = {k: np.int64(v) if type(v) is int else v for k, v in self.attributes.items()}
        call = jax.ffi.ffi_call(f"jax_aclnn_{handler}", types)
        return jax.block_until_ready(call(*(x for _, x in self.operands), **names | attributes))

    def with_attributes(self, **attributes):
        return dataclasses.replace(self, attributes=self.attributes | attributes)


def named(**arrays):
    return list(arrays.items())


SIDES = ("operands", "results")
ROWS = {"axis": 0, "out_of_range": "raise"}
ELEMENTS = ROWS | {"mapped_axes": 0}
BAGS = ROWS | {"padding": -1}
SUMS = BAGS | {"mode": "sum"}
TABLE, IDS, OFFSETS, POOLED = floats(5, 3), ints(4), ints(3), floats(2, 3)
SPARSE = {"axis": 0, "bound": 5}
TERMS = named(ids=IDS, rows=POOLED, sources=IDS, scales=floats(4), factor=floats())
PIECES = [("pieces", POOLED), ("pieces", floats(3, 3))]
VALUES = floats(4, 3)
LERP = RawCall(named(start=TABLE, end=TABLE, weight=TABLE), named(result=TABLE), {})
WRITE_ROWS = RawCall(named(table=TABLE, ids=IDS, values=VALUES), named(table=TABLE), ROWS)
SORT = named(order=IDS, starts=OFFSETS, in_order=ints())
SENT, RECEIVED, PER_EDGE = floats(5, 2, 3), floats(2, 2, 3), floats(4, 2)
KEYS = named(sender_keys=SENT, receiver_keys=RECEIVED, key_weights=PER_EDGE)
EDGES = KEYS + SORT + named(senders=IDS, receivers=IDS, rows=SENT)
FEATURES = named(weights=floats(4), offsets=OFFSETS, ids=IDS)
SLOTS = {"slots": np.int64([0, 0, 5, 1, 0, 2]), "features": "'a'"}
WORDS = {"keys": (4, 2), "held": (5, 2), "slots": (10, 3), "stamps": (5,), "counters": (7,)}
# Missing keys, and an empty map.
KEY_MAP = [(k, np.full(s, 2**32 - 1 if len(s) == 2 else 0, np.uint32)) for k, s in WORDS.items()]
KEYED = ROWS | {"reversed": 0, "reduce": "sum"}

# The last operand of each is one that it cannot do without.
VALID_CALLS = {
    "embedding": RawCall(named(table=TABLE, ids=IDS), named(values=VALUES), ROWS),
    "take": RawCall(named(fill=TABLE[0, 0], table=TABLE, ids=IDS), named(values=VALUES), ROWS),
    "index_add": WRITE_ROWS,
    "index_copy": WRITE_ROWS,
    "gather": RawCall(named(table=TABLE, ids=ints(4, 3)), named(values=VALUES), ELEMENTS),
    "scatter_add": RawCall(
        named(table=TABLE, ids=ints(4, 3), values=VALUES), named(table=TABLE), ELEMENTS
    ),
    "scatter": RawCall(
        named(table=TABLE, ids=ints(4, 3), values=VALUES),
        named(table=TABLE),
        ELEMENTS | {"reduce": "max", "include_self": 0},
    ),
    # The length of `starts` is what gives the number of segments, so only 0 is too short.
    "sort_segments": RawCall(named(ids=IDS), named(order=IDS, starts=ints(1), in_order=ints()), {}),
    "edge_reduce": RawCall(named(weights=PER_EDGE) + EDGES, named(pooled=RECEIVED), KEYED),
    "edge_dots": RawCall(EDGES + named(pooled=RECEIVED), named(dots=PER_EDGE), KEYED),
    "segment_softmax": RawCall(
        named(logits=PER_EDGE, ids=IDS), named(shares=PER_EDGE), ROWS | {"bound": 2}
    ),
    "lerp": LERP,
    "lerp_inplace": LERP,
    "split": RawCall(named(whole=TABLE), PIECES, {"axis": 0}),
    "concatenate": RawCall(PIECES, named(whole=TABLE), {"axis": 0}),
    "embedding_bag": RawCall(
        named(weights=floats(4), offsets=OFFSETS, ids=IDS, table=TABLE), named(pooled=POOLED), SUMS
    ),
    "quantize": RawCall(
        named(rows=TABLE), named(data=np.zeros((5, 3 + 8), np.uint8), faults=ints(5)), {"bits": 8}
    ),
    "quantized_bag": RawCall(
        named(weights=floats(4), offsets=OFFSETS, ids=IDS, table=np.zeros((5, 3 + 8), np.uint8)),
        named(pooled=POOLED),
        SUMS | {"bits": 8},
    ),
    "embedding_bag_backward": RawCall(
        named(weights=floats(4), offsets=OFFSETS, ids=IDS, pooled=POOLED), named(table=TABLE), SUMS
    ),
    "embedding_bag_dots": RawCall(
        named(table=TABLE, ids=IDS, offsets=OFFSETS, pooled=POOLED), named(dots=floats(4)), BAGS
    ),
    "pool_features": RawCall(
        FEATURES + named(tables=TABLE),
        named(pooled=POOLED),
        SLOTS | {"bits": np.int64([0]), "joined": 0},
    ),
    "feature_terms": RawCall(
        named(weights=floats(4), offsets=ints(1), ids=IDS),
        named(ids=IDS, sources=IDS, scales=floats(4)),
        SLOTS | {"bound": 5, "sources": np.int64([0, 1])},
    ),
    "find_keys": RawCall(KEY_MAP[::2], named(ids=IDS), {}),
    "insert_keys": RawCall(
        KEY_MAP, named(ids=IDS, fresh=IDS) + KEY_MAP[1:], {"admit": 1, "evicts": 1, "lasting": 0}
    ),
    "top_k": RawCall(
        named(bias=floats(5), excluded=IDS, offsets=np.int32([0, 1, 4]), window=np.int32([0, 5]))
        + named(table=np.zeros((5, 3 + 8), np.uint8), queries=POOLED),
        named(scores=floats(2, 4), ids=ints(2, 4)),
        {"bits": 8, "bias_by_id": 0},
    ),
    "sparse_merge": RawCall(TERMS[::-1], named(merged=VALUES, firsts=IDS), SPARSE),
    "sparse_add": RawCall(TERMS + named(table=TABLE), named(table=TABLE), SPARSE),
    "sparse_step": RawCall(
        TERMS + named(rate=floats(), eps=floats(), decay=floats(), table=TABLE, squares=TABLE),
        named(steps=VALUES, table=TABLE, squares=TABLE),
        SPARSE | {"rule": "adagrad"},
    ),
}

# Each makes any one buffer of a valid call disagree with the others.
DEFORMATIONS = {
    "shorter": lambda x: x[..., :-1] if x.ndim else floats(0),
    "of higher rank": lambda x: np.stack([x, x]),
    "narrower": lambda x: x.astype(np.int16),
}


def inconsistent_calls(call):
    for side in SIDES:
        buffers = getattr(call, side)
        for i, (label, buffer) in enumerate(buffers):
            for name, deform in DEFORMATIONS.items():
                changed = [*buffers[:i], (label, deform(buffer)), *buffers[i + 1 :]]
                yield f"{side}[{i}] {name}", dataclasses.replace(call, **{side: changed})
        names = [label for label, _ in buffers]
        yield (
            f"{side} with a name too many",
            call.with_attributes(**{side: " ".join([*names, "x"])}),
        )
        yield f"{side} with a name too few", call.with_attributes(**{side: " ".join(names[1:])})
        yield f"{side} twice", dataclasses.replace(call, **{side: buffers * 2})
    yield "an operand short", dataclasses.replace(call, operands=call.operands[:-1])
    unknown = [(label, x.astype(jnp.float8_e5m2)) for label, x in call.operands]
    yield "an unknown dtype", dataclasses.replace(call, operands=unknown)
    choices = [(name, "median") for name in ("mode", "rule", "reduce", "out_of_range")]
    sizes = [("axis", -1), ("axis", 2), ("axis", "0"), ("bound", -1), ("bits", 0), ("bits", 4)]
    for name, value in sizes + choices:
        if name in call.attributes:
            yield f"{name}={value!r}", call.with_attributes(**{name: value})
    if call.attributes:
        yield "no attributes", dataclasses.replace(call, attributes={})


def is_refused(handler, call):
    try:
        call.run(handler)
    except RUN_TIME_ERRORS as error:
        return "jax_aclnn: expected " in str(error)
    return False


def test_no_handler_is_left_out():
    on_cpu = {name for name in _native.handlers() if not name.endswith("_ascend")}
    assert {*VALID_CALLS, "check_index", "check_features", "report", "after"} == on_cpu


@pytest.mark.parametrize("handler", VALID_CALLS)
def test_inconsistent_calls_are_errors(handler):
    valid = VALID_CALLS[handler]
    assert [name for name, call in inconsistent_calls(valid) if not is_refused(handler, call)] == []
    valid.run(handler)


@pytest.mark.parametrize(
    "operands", [[ints(0), ints()], [ints(2, 2), ints()], [floats(2), ints()], [ints(2), ints(0)]]
)
def test_report_needs_a_finding_and_its_value(operands):
    finding, value = operands
    attributes = {"bound": 5, "subject": "index"}
    call = RawCall(named(finding=finding, value=value), named(zero=ints()), attributes)
    assert is_refused("report", call)


def test_the_checks_need_ids():
    index = {"bound": 5, "hidden_axes": 0, "out_of_range": "raise"}
    for handler, others, attributes in [
        ("check_index", [], index),
        ("check_features", FEATURES[:2], SLOTS),
    ]:
        call = RawCall(others + named(ids=IDS), named(zero=ints()), attributes)
        assert call.run(handler) == [0]
        assert is_refused(
            handler, dataclasses.replace(call, operands=others + named(ids=floats(4)))
        )


def test_after_takes_any_operands_and_needs_a_result_that_it_can_fill():
    assert RawCall([("reads", TABLE), ("reads", IDS)], named(zero=ints()), {}).run("after") == [0]
    assert is_refused("after", RawCall([], named(zero=np.zeros(3, jnp.float8_e5m2)), {}))


def test_buffers_are_found_by_name_and_other_attributes_are_ignored():
    start, end, weight = np.float32([[1], [5], [0.25]])
    call = RawCall(named(weight=weight, end=end, start=start), named(result=start), {"extra": 1})
    assert call.run("lerp")[0] == 2


@pytest.mark.parametrize(
    ("scope", "ending"), [("", r"table(?! \(in)"), ("a/b", r"table \(in a/b\)")]
)
def test_an_error_names_its_op_and_scope(scope, ending):
    call = RawCall(named(ids=IDS), named(values=VALUES), ROWS | {"op": "lookup", "scope": scope})
    with pytest.raises(RUN_TIME_ERRORS, match=f"lookup: expected one operand named {ending}"):
        call.run("embedding")
