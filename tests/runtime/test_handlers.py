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
    operands: list
    results: list
    attributes: dict

    def run(self, handler):
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.results]
        attributes = {k: np.int64(v) if type(v) is int else v for k, v in self.attributes.items()}
        call = jax.ffi.ffi_call(f"jax_aclnn_{handler}", types)
        return jax.block_until_ready(call(*self.operands, **attributes))


ROWS = {"axis": 0, "out_of_range": "raise"}
ELEMENTS = ROWS | {"mapped_axes": 0}
BAGS = ROWS | {"padding": -1}
SUMS = BAGS | {"mode": "sum"}
TABLE, IDS, OFFSETS, POOLED = floats(5, 3), ints(4), ints(3), floats(2, 3)
GRADIENT = [IDS, POOLED, ints(4), floats(4)]
LERP = RawCall([TABLE, TABLE, TABLE], [TABLE], {})

VALID_CALLS = {
    "embedding": RawCall([TABLE, IDS], [floats(4, 3)], ROWS),
    "index_add": RawCall([TABLE, IDS, floats(4, 3)], [TABLE], ROWS),
    "gather": RawCall([TABLE, ints(4, 3)], [floats(4, 3)], ELEMENTS),
    "scatter_add": RawCall([TABLE, ints(4, 3), floats(4, 3)], [TABLE], ELEMENTS),
    "lerp": LERP,
    "lerp_inplace": LERP,
    "split": RawCall([TABLE], [POOLED, floats(3, 3)], {"axis": 0}),
    "concatenate": RawCall([POOLED, floats(3, 3)], [TABLE], {"axis": 0}),
    "embedding_bag": RawCall([TABLE, IDS, OFFSETS, floats(4)], [POOLED], SUMS),
    "embedding_bag_backward": RawCall([POOLED, IDS, OFFSETS, floats(4)], [TABLE], SUMS),
    "embedding_bag_dots": RawCall([TABLE, IDS, OFFSETS, POOLED], [floats(4)], BAGS),
    "check_index": RawCall([IDS], [IDS], {"bound": 5, "hidden_axes": 0, "out_of_range": "raise"}),
    "sparse_add": RawCall([TABLE, *GRADIENT], [TABLE], {}),
    "sparse_step": RawCall(
        [floats(4), *GRADIENT, TABLE], [IDS, floats(4, 3), TABLE], {"bound": 5, "rule": "adagrad"}
    ),
}

# Each makes any one buffer of a valid call disagree with the others.
DEFORMATIONS = {
    "shorter": lambda x: x[..., :-1],
    "of higher rank": lambda x: np.stack([x, x]),
    "narrower": lambda x: x.astype(np.int16),
}


def inconsistent_calls(call):
    for side in ("operands", "results"):
        buffers = getattr(call, side)
        for i, buffer in enumerate(buffers):
            for name, deform in DEFORMATIONS.items():
                changed = [*buffers[:i], deform(buffer), *buffers[i + 1 :]]
                yield f"{side}[{i}] {name}", dataclasses.replace(call, **{side: changed})
    yield "an operand short", dataclasses.replace(call, operands=call.operands[:-1])
    yield "all absent", dataclasses.replace(call, attributes=call.attributes | {"absent": -1})
    unknown = [x.astype(jnp.float8_e5m2) for x in call.operands]
    yield "an unknown dtype", dataclasses.replace(call, operands=unknown)
    for name, value in [("axis", -1), ("axis", 2), ("axis", "0"), ("bound", -1), ("mode", "min")]:
        if name in call.attributes:
            attributes = call.attributes | {name: value}
            yield f"{name}={value!r}", dataclasses.replace(call, attributes=attributes)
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
    assert {*VALID_CALLS, "report", "after"} == on_cpu


@pytest.mark.parametrize("handler", VALID_CALLS)
def test_inconsistent_calls_are_errors(handler):
    valid = VALID_CALLS[handler]
    assert [name for name, call in inconsistent_calls(valid) if not is_refused(handler, call)] == []
    valid.run(handler)


@pytest.mark.parametrize(
    "operands", [[ints(0), ints()], [ints(2, 2), ints()], [floats(2), ints()], [ints(2), ints(0)]]
)
def test_report_needs_a_finding_and_its_value(operands):
    assert is_refused("report", RawCall(operands, [ints()], {"bound": 5, "subject": "index"}))


def test_after_takes_any_operands_and_needs_a_result_that_it_can_fill():
    assert RawCall([TABLE, IDS], [ints()], {}).run("after") == [0]
    assert is_refused("after", RawCall([], [np.zeros(3, jnp.float8_e5m2)], {}))
