"""Programs in which XLA's GPU compiler fuses a slice into our call, as `h100.py` checks.

It fuses only slices of a multiple of 256 bytes, at a constant or at a loop's counter. JAX 0.10.2
does so only when asked, and then cannot compile a call that has a constant operand.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_aclnn as ja

FLAT = np.arange(128, dtype="float32")
TABLE = FLAT[:64].reshape(8, 8)
IDS = np.arange(128, dtype="int32") ** 2 % 7


def read(table, ids):
    return ja.embedding(table, ids, out_of_range="ignore")


def sliding_window(flat, ids):
    def turn(start, total):
        window = lax.dynamic_slice(flat, [start], [64], allow_negative_indices=False)
        return total + read(window.reshape(8, 8), ids)

    return lax.fori_loop(0, 3, turn, jnp.zeros((len(ids), 8)))


def stacked_gradients(table, ids):
    return lax.map(lambda own: jax.grad(lambda table: read(table, own).sum())(table), ids)


def add_to_second(tables, ids, rows):
    return ja.index_add(tables[1], 0, ids, rows, out_of_range="ignore")


# The function, its arguments and its result.
CASES = {
    "ids that are 4 bytes off": (
        lambda table, ids: read(table, ids[1:65]),
        (TABLE, IDS),
        TABLE[IDS[1:65]],
    ),
    "a table that is 4 bytes off": (
        lambda flat, ids: read(flat[1:65].reshape(8, 8), ids),
        (FLAT, IDS),
        TABLE[IDS] + 1,
    ),
    "a window that slides": (sliding_window, (FLAT, IDS), 3 * TABLE[IDS] + 3),
    "an overwritten operand": (
        add_to_second,
        (FLAT.reshape(2, 8, 8), np.arange(8, dtype="int32")[::-1], TABLE),
        TABLE + 64 + TABLE[::-1],
    ),
    "a stacked result": (
        stacked_gradients,
        (TABLE, IDS.reshape(2, 64)),
        np.float32([np.outer(np.bincount(x, minlength=8), [1] * 8) for x in IDS.reshape(2, 64)]),
    ),
}
