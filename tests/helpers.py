"""What each back end promises, test data, and comparisons that know about both."""

import contextlib
import enum
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
import reference
from jax_aclnn import _native


class Promise(enum.Enum):
    EXACT_COPIES = "values that are only moved keep their bits"
    ORDERED_SUMS = "sums add in index order, so they equal the reference bit for bit"
    UNFUSED_LERP = "lerp rounds each step of its formula, so it equals the reference bit for bit"
    RAISES = "a bad index or offset is a run-time error"
    FILLS = "in place of that error, reads give the fill value of jnp.take and writes are dropped"
    KERNELS = "every op runs on the C++ kernels, with their SIMD levels and their costs"
    GPU_KERNELS = "the ops on rows run on the CUDA kernels"


PROMISES = {
    "auto": {Promise.EXACT_COPIES, Promise.RAISES, Promise.ORDERED_SUMS},
    "cpu": set(Promise) - {Promise.FILLS, Promise.GPU_KERNELS},
    "xla": {Promise.EXACT_COPIES, Promise.FILLS},
    "xla_checked": {Promise.EXACT_COPIES, Promise.RAISES},
    "cuda": {Promise.EXACT_COPIES, Promise.RAISES, Promise.GPU_KERNELS},
    "ascend": {Promise.EXACT_COPIES, Promise.RAISES},
}

# Which of the two a failed kernel raises depends on JAX's dispatch path.
RUN_TIME_ERRORS = (jax.errors.JaxRuntimeError, ValueError)

BFLOAT16 = np.dtype(jnp.bfloat16)
HALVES = [np.dtype("float16"), BFLOAT16]
FLOATS = [*HALVES, np.dtype("float32"), np.dtype("float64")]
INEXACT = [*FLOATS, np.dtype("complex64"), np.dtype("complex128")]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [np.dtype(bool), *INTEGERS, *INEXACT]

# At the vector widths and between each pair, with some that need several vectors and a tail.
WIDTHS = [1, 3, 6, 8, 10, 16, 17, 50, 64, 131]

W = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
X = np.array([[1, 2, 3], [4, 5, 6]], np.float32)


def needs_x64(*dtypes):
    return any(np.dtype(d).name in ("int64", "uint64", "float64", "complex128") for d in dtypes)


def each_dtype(dtypes, name="dtype"):
    """Parametrizes a test over `dtypes`, with x64 on only for those that need it."""
    cases = [
        pytest.param(d, id=np.dtype(d).name, marks=[pytest.mark.x64] if needs_x64(d) else [])
        for d in dtypes
    ]
    return pytest.mark.parametrize(name, cases)


def f32(values):
    return np.array(values, np.float32)


def i32(values):
    return np.array(values, np.int32)


def random_values(rng, shape, dtype=np.float32):
    """Standard normal floats, or integers over the whole range, so that sums overflow."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        values = rng.random(shape) < 0.3
    elif dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    elif dtype.kind == "c":
        values = rng.standard_normal(shape) + 1j * rng.standard_normal(shape)
    else:
        values = rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def random_ids(rng, shape, size, dtype=np.int32, *, stray=False):
    """Ids for an axis of `size`. With `stray`, about half of them lie outside it."""
    margin = size // 2 + 1 if stray else 0
    low = 0 if np.dtype(dtype).kind == "u" else -margin
    return np.asarray(rng.integers(low, size + margin, shape)).astype(dtype)


def random_offsets(rng, bags, length, dtype=np.int32):
    offsets = np.sort(rng.integers(0, length + 1, bags)).astype(dtype)
    offsets[:1] = 0
    return offsets


def _paired_leaves(actual, expected):
    """Pairs the arrays of two pytrees, which must agree in structure, shapes and dtypes."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        yield got, wanted


def _comparable(x):
    return x.astype(np.float32) if x.dtype in HALVES else x


def assert_equal(actual, expected):
    """Equal values, NaN included. Only `assert_same_bits` tells the two zeros apart."""
    for got, wanted in _paired_leaves(actual, expected):
        np.testing.assert_array_equal(_comparable(got), _comparable(wanted))


def assert_same_bits(actual, expected):
    for got, wanted in _paired_leaves(actual, expected):
        assert got.tobytes() == wanted.tobytes(), f"{got} and {wanted} differ in their bits"


def assert_close(actual, expected):
    """Equal but for the order of sums. Half types round once, so they get one unit at most."""
    for got, wanted in _paired_leaves(actual, expected):
        if wanted.dtype not in INEXACT:
            np.testing.assert_array_equal(got, wanted)
            continue
        got_wide, wanted_wide = _comparable(got), _comparable(wanted)
        rounding = 32 * float(np.finfo(wanted_wide.dtype).eps)
        scale = np.abs(wanted_wide[np.isfinite(wanted_wide)]).max(initial=1)
        unit = float(jnp.finfo(wanted.dtype).eps)
        np.testing.assert_allclose(got_wide, wanted_wide, rtol=unit, atol=rounding * scale)


def at_each_simd_level(compute):
    """The results of `compute()` at each SIMD level of this machine."""
    original = _native.simd_level()
    results = []
    try:
        for level in _native.simd_levels():
            _native.set_simd_level(level)
            results.append(jax.block_until_ready(compute()))
    finally:
        _native.set_simd_level(original)
    return results


def check(backend, compute, expected, exact_if=Promise.EXACT_COPIES):
    """Compares `compute()` with `expected`: exactly if the back end promises `exact_if`.

    On the C++ kernels, every SIMD level must also give the same result.
    """
    if Promise.KERNELS in PROMISES[backend]:
        result, *others = at_each_simd_level(compute)
        for other in others:
            assert_equal(other, result)
    else:
        result = compute()
    (assert_equal if exact_if in PROMISES[backend] else assert_close)(result, expected)


@contextlib.contextmanager
def refused(op, *patterns, error=(TypeError, ValueError)):
    """Expects an error whose message names `op` and matches each of `patterns`."""
    with pytest.raises(error) as caught:
        yield
    for pattern in (rf"\b{op}\b", *patterns):
        assert re.search(pattern, str(caught.value)), f"no {pattern!r} in: {caught.value}"


def bad_index(op, value, position, size):
    """Expects the run-time error for an index out of range."""
    message = f"{op}: index {value} at position {position} is out of range for an axis of size"
    return refused(op, re.escape(message) + rf" {size}\b", '"ignore"', error=RUN_TIME_ERRORS)


def grad_of_sum(function, argnums=0):
    return jax.jit(jax.grad(lambda *args: function(*args).sum(), argnums))


def with_gradients_of_sum(function, *args):
    """The result, and after it the gradient of its sum for each argument."""
    result, pull_back = jax.vjp(function, *args)
    return result, *pull_back(jnp.ones_like(result))


class Call:
    """One call of an op. Its NumPy arrays are the operands; all other arguments are static."""

    def __init__(self, op, *args, **options):
        self.op, self.args, self.options = op, args, options
        arguments = {**dict(enumerate(args)), **options}
        self._slots = [key for key, value in arguments.items() if isinstance(value, np.ndarray)]
        self.arrays = [arguments[slot] for slot in self._slots]
        self.differentiable = tuple(i for i, a in enumerate(self.arrays) if a.dtype in INEXACT)

    def __repr__(self):
        return f"Call({self.op!r}, *{self.args!r}, **{self.options!r})"

    def run(self, ops, *arrays):
        """Calls the op of that name in the namespace `ops`, on these operands."""
        given = dict(zip(self._slots, arrays, strict=True))
        args = [given.get(i, value) for i, value in enumerate(self.args)]
        options = {name: given.get(name, value) for name, value in self.options.items()}
        return getattr(ops, self.op)(*args, **options)

    def library(self, *arrays):
        return self.run(ja, *arrays)

    def reference(self, *arrays):
        return self.run(reference, *arrays)

    def expected(self):
        return self.reference(*self.arrays)

    @property
    def exact_if(self):
        """The promise under which the result equals the reference's exactly, if there is one."""
        if self.op in ("lerp", "lerp_inplace"):
            return Promise.UNFUSED_LERP
        if self.op in ("scatter_add", "index_add"):
            return Promise.ORDERED_SUMS if self.options.get("alpha", 1) == 1 else None
        if self.op in ("scatter_reduce", "segment_reduce", "aggregate"):
            reduce = self.options.get("reduce", "sum")
            exact = {"sum": Promise.ORDERED_SUMS, "mean": None, "prod": None}
            return exact.get(reduce, Promise.EXACT_COPIES)
        if self.op == "segment_softmax":
            return None
        if self.op != "embedding_bag" or self.options.get("mode") == "max":
            return Promise.EXACT_COPIES
        plain = self.options.get("mode") == "sum" and self.options.get("per_sample_weights") is None
        return Promise.ORDERED_SUMS if plain else None

    def check(self, backend):
        """Compares the jitted op with the reference."""
        check_calls(backend, [self])

    def check_vjp(self, backend, cotangent, expected, exact_if=Promise.ORDERED_SUMS):
        """Compares the gradients of the differentiable operands with the list `expected`."""

        @jax.jit
        def pull_back(arrays, cotangent):
            function, primals = fix_others(self.library, arrays, self.differentiable)
            return list(jax.vjp(function, *primals)[1](cotangent))

        check(backend, lambda: pull_back(self.arrays, cotangent), expected, exact_if)

    def check_refused(self, *patterns, error=(TypeError, ValueError)):
        """Expects the call to fail while it is traced."""
        with refused(self.op, *patterns, error=error):
            jax.eval_shape(self.library, *self.arrays)


def _in_one_program(calls):
    """A function that gives the results of all the calls, for one compilation."""
    run = jax.jit(lambda operands: [c.library(*a) for c, a in zip(calls, operands, strict=True)])
    return lambda: run([call.arrays for call in calls])


def check_calls(backend, calls):
    """Compares calls of one kind with the reference."""
    (exact_if,) = {call.exact_if for call in calls}
    check(backend, _in_one_program(calls), [call.expected() for call in calls], exact_if)


def check_together(calls):
    """Compares calls of any kinds with the reference, but for the order of sums."""
    assert_close(_in_one_program(calls)(), [call.expected() for call in calls])


def fix_others(function, arrays, free):
    """`function` as a function of the arguments at positions `free` alone, and those arguments."""

    def of_free(*values):
        given = dict(zip(free, values, strict=True))
        return function(*(given.get(i, array) for i, array in enumerate(arrays)))

    return of_free, [arrays[i] for i in free]


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def batch(calls, in_axes):
    """Operands that hold one example per call along `in_axes`, and each example's own operands.

    An unmapped operand is taken from the first call.
    """
    examples = [
        [(calls[0] if axis is None else call).arrays[i] for i, axis in enumerate(in_axes)]
        for call in calls
    ]
    operands = [
        column[0] if axis is None else np.stack(column, axis)
        for axis, column in zip(in_axes, zip(*examples, strict=True), strict=True)
    ]
    return operands, examples


def check_vmap(backend, calls, in_axes):
    """Compares the op, mapped over `calls`, with a loop over the reference."""
    call = calls[0]
    operands, examples = batch(calls, in_axes)
    mapped = jax.jit(jax.vmap(call.library, tuple(in_axes)))
    expected = stack([call.reference(*example) for example in examples])
    check(backend, lambda: mapped(*operands), expected, call.exact_if)
