"""Every op under every transform. Values come from the reference, derivatives from differences."""

import itertools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from helpers import (
    Promise,
    assert_close,
    batch,
    check,
    check_vmap,
    fix_others,
    random_values,
    stack,
)

from . import differences
from .differences import assert_matches, energy, inner
from .examples import each_example, is_linear, linear_operands

pytestmark = each_example
# These transforms only compose the rules and primitives that the others test on every back end.
not_on_xla = pytest.mark.needs(Promise.RAISES)


@pytest.fixture
def call(draw, rng):
    return draw(rng)


@pytest.fixture
def calls(draw, rng):
    """Examples to map over. No operand has an axis of this length, so a mix-up of axes shows."""
    return [draw(rng) for _ in range(7)]


def like(rng, tree):
    return jax.tree.map(lambda leaf: random_values(rng, np.shape(leaf)), tree)


def compare_derivatives(call, by_jax, by_differences, free=None):
    """Applies each to the op as a function of its `free` operands, and evaluates the results."""
    free = free or call.differentiable

    @jax.jit
    def derive(*arrays):
        function, point = fix_others(call.library, arrays, free)
        return by_jax(function)(*point)

    function, point = fix_others(call.reference, call.arrays, free)
    assert_matches(derive(*call.arrays), by_differences(function)(*point))


def energy_of(function):
    return lambda *args: energy(function(*args))


def grad_of(function):
    return lambda *args: jax.grad(function, tuple(range(len(args))))(*args)


def jvp_of(function, tangents):
    return lambda *args: jax.jvp(function, args, tuple(tangents))[1]


def paired_with(cotangent):
    """Estimates a pull-back: the gradient of the inner product with `cotangent`."""
    return lambda function: differences.gradient(lambda *args: inner(function(*args), cotangent))


def check_lifted(lift, call, operands, expected):
    """Checks the value and the gradient of `lift(op)` against a loop over the reference."""

    def loss(*arrays):
        result = lift(call.library)(*arrays)
        return energy(result), result

    grads, result = jax.jit(jax.grad(loss, call.differentiable, has_aux=True))(*operands)
    assert_close(result, expected(*operands))
    estimate = differences.gradient_at(energy_of(expected), operands, call.differentiable)
    assert_matches(grads, estimate)


def looped(function, in_axes):
    """What `jax.vmap` means, in NumPy, for axes that are 0 or None."""

    def loop(*operands):
        pairs = list(zip(operands, in_axes, strict=True))
        count = next(len(operand) for operand, axis in pairs if axis == 0)
        examples = [[o if axis is None else o[k, ...] for o, axis in pairs] for k in range(count)]
        return stack([function(*example) for example in examples])

    return loop


def only_first_and_all_but_first(call):
    """Two ways to map a call: over its first operand, and over the others."""
    others = len(call.arrays) - 1
    return [(0, *[None] * others), (None, *[0] * others) if others else (0,)]


def test_jit(backend, call):
    call.check(backend)


def test_vmap_over_every_subset_of_operands(backend, calls):
    call = calls[0]
    subsets = [s for s in itertools.product((0, None), repeat=len(call.arrays)) if 0 in s]
    operands = [batch(calls, in_axes)[0] for in_axes in subsets]
    cases = list(zip(subsets, operands, strict=True))

    @jax.jit
    def map_each(operands):
        return [jax.vmap(call.library, s)(*o) for s, o in zip(subsets, operands, strict=True)]

    expected = [looped(call.reference, in_axes)(*arrays) for in_axes, arrays in cases]
    check(backend, lambda: map_each(operands), expected, call.exact_if)


def test_vmap_over_last_axes(backend, calls):
    check_vmap(backend, calls, [-1] * len(calls[0].arrays))


def test_vmap_over_no_examples(backend, call):
    def none_of(array):
        return np.zeros((0, *array.shape), array.dtype)

    result = jax.jit(jax.vmap(call.library))(*map(none_of, call.arrays))
    assert_close(result, jax.tree.map(none_of, call.expected()))


@pytest.mark.parametrize("order", [1, -1], ids=["first operand outside", "first operand inside"])
@not_on_xla
def test_nested_vmap(backend, calls, order):
    call = calls[0]
    outer, within = only_first_and_all_but_first(call)[::order]
    groups = [batch(calls[k : k + 3], within)[0] for k in (0, 3)]
    operands = [
        column[0] if axis is None else np.stack(column)
        for axis, column in zip(outer, zip(*groups, strict=True), strict=True)
    ]
    nested = jax.jit(jax.vmap(jax.vmap(call.library, within), outer))
    expected = looped(looped(call.reference, within), outer)(*operands)
    check(backend, lambda: nested(*operands), expected, call.exact_if)


def test_jvp_of_each_operand_and_of_all(backend, rng, call):
    for free in sorted({call.differentiable, *((i,) for i in call.differentiable)}):
        tangents = like(rng, [call.arrays[i] for i in free])
        compare_derivatives(
            call,
            lambda function, tangents=tangents: jvp_of(function, tangents),
            lambda function, tangents=tangents: differences.along(function, tangents),
            free,
        )


@not_on_xla
def test_vjp_without_jit(backend, rng, call):
    cotangent = like(rng, call.expected())
    function, point = fix_others(call.library, call.arrays, call.differentiable)
    value, pull_back = jax.vjp(function, *point)
    assert_close(value, call.expected())
    reference, _ = fix_others(call.reference, call.arrays, call.differentiable)
    assert_matches(pull_back(cotangent), paired_with(cotangent)(reference)(*point))


def test_grad(backend, call):
    differences.check_gradient(call)


def test_hessian(backend, rng, call):
    # On a subspace that moves every operand, so that mixed derivatives count too.
    directions = [like(rng, [call.arrays[i] for i in call.differentiable]) for _ in range(2)]

    def by_jax(function):
        def moved(steps, point):
            for step, direction in zip(steps, directions, strict=True):
                point = [p + step * d for p, d in zip(point, direction, strict=True)]
            return energy(function(*point))

        return lambda *point: jax.hessian(moved)(np.zeros(2, np.float32), point)

    def by_differences(function):
        slopes = [differences.along(energy_of(function), d) for d in directions]
        curvatures = [[differences.along(slope, d) for d in directions] for slope in slopes]
        return lambda *point: np.array([[entry(*point) for entry in row] for row in curvatures])

    compare_derivatives(call, by_jax, by_differences)


@not_on_xla
def test_third_order_in_reverse_mode(backend, rng, call):
    directions = like(rng, [call.arrays[i] for i in call.differentiable])

    def by_jax(function):
        def slope_of(scalar):
            return lambda *args: inner(grad_of(scalar)(*args), directions)

        return slope_of(slope_of(slope_of(energy_of(function))))

    def by_differences(function):
        scalar = energy_of(function)
        for _ in range(3):
            scalar = differences.along(scalar, directions)
        return scalar

    compare_derivatives(call, by_jax, by_differences)


@not_on_xla
def test_linear_transpose(backend, rng, call):
    cotangent = like(rng, call.expected())

    def by_jax(function):
        def transposed(*point):
            linear = function if is_linear(call) else jax.linearize(function, *point)[1]
            return jax.linear_transpose(linear, *point)(cotangent)

        return transposed

    compare_derivatives(call, by_jax, paired_with(cotangent), linear_operands(call))


@pytest.mark.parametrize("which", [0, 1], ids=["first operand mapped", "first operand shared"])
def test_grad_of_vmap(backend, calls, which):
    call = calls[0]
    in_axes = only_first_and_all_but_first(call)[which]
    operands, _ = batch(calls[:2], in_axes)
    check_lifted(lambda op: jax.vmap(op, in_axes), call, operands, looped(call.reference, in_axes))


@not_on_xla
def test_per_example_gradients(backend, calls):
    call = calls[0]
    in_axes = only_first_and_all_but_first(call)[1]
    operands, examples = batch(calls[:2], in_axes)
    grads = jax.jit(jax.vmap(jax.grad(energy_of(call.library), call.differentiable), in_axes))
    estimates = [
        differences.gradient_at(energy_of(call.reference), example, call.differentiable)
        for example in examples
    ]
    assert_matches(grads(*operands), stack(estimates))


@not_on_xla
def test_scan(backend, calls):
    call = calls[0]
    in_axes = only_first_and_all_but_first(call)[1]
    scanned = [i for i, axis in enumerate(in_axes) if axis == 0]

    def lift(op):
        def scan(*operands):
            step, steps = fix_others(op, operands, scanned)
            return jax.lax.scan(lambda _, arrays: (None, step(*arrays)), None, steps)[1]

        return scan

    check_lifted(lift, call, batch(calls[:2], in_axes)[0], looped(call.reference, in_axes))


@not_on_xla
def test_checkpoint(backend, call):
    def by_jax(function):
        return grad_of(jax.checkpoint(energy_of(function)))

    compare_derivatives(call, by_jax, lambda function: differences.gradient(energy_of(function)))


@pytest.mark.parametrize("which", [0, 1], ids=["first operand sharded", "first operand replicated"])
def test_shard_map(backend, call, which):
    # Even on one device, sharded and replicated operands differ in type, as do their cotangents.
    in_axes = only_first_and_all_but_first(call)[which]
    mesh = Mesh(jax.devices()[:1], ("devices",))
    sharded = PartitionSpec("devices")
    in_specs = tuple(PartitionSpec() if axis is None else sharded for axis in in_axes)

    def lift(op):
        def per_device(*blocks):
            pairs = zip(blocks, in_axes, strict=True)
            result = op(*(block if axis is None else block[0] for block, axis in pairs))
            return jax.tree.map(lambda leaf: leaf[None], result)

        return jax.shard_map(per_device, mesh=mesh, in_specs=in_specs, out_specs=sharded)

    check_lifted(lift, call, batch([call], in_axes)[0], looped(call.reference, in_axes))
