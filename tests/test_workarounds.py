"""The tricks of `_core/workarounds.py`. If a test that one "is needed" fails, remove the trick.

`sharding/four_devices/test_workarounds.py` has those that need several devices.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_aclnn as ja
from helpers import assert_equal, i32
from jax_aclnn._backends import BACKENDS
from jax_aclnn._core import workarounds
from jax_aclnn._core.divergence import Flow, enclosing_control_flow
from jax_aclnn._ops.embedding_primitives import embedding_p

ROWS = 1 << 16
# A trick that only this JAX needs can go when the package stops supporting it.
IS_OLDEST_JAX = jax.__version_info__ < (0, 11)


def copies_the_table(order):
    def step(table, ids):
        old = ja.embedding(table, ids)
        return ja.index_add(table, 0, ids + order(old), jnp.ones((8, 4))), old

    types = jax.ShapeDtypeStruct((ROWS, 4), "float32"), jax.ShapeDtypeStruct((8,), "int32")
    with ja.backend("cpu"):
        compiled = jax.jit(step, donate_argnums=0).lower(*types).compile()
    return compiled.memory_analysis().temp_size_in_bytes >= ROWS


def test_order_after_works():
    assert not copies_the_table(lambda old: workarounds.order_after([old], BACKENDS["cpu"]))


@pytest.mark.parametrize(
    "order",
    [lambda old: 0, lambda old: lax.optimization_barrier((jnp.int32(0), old))[0]],
    ids=["nothing", "optimization_barrier"],
)
def test_order_after_is_needed(order):
    assert copies_the_table(order) == IS_OLDEST_JAX


def builds_a_table_for_each_read():
    def loss(table, ids):
        return sum(jnp.tanh(ja.embedding(table, own)).sum() for own in ids)

    types = jax.ShapeDtypeStruct((ROWS, 4), "float32"), jax.ShapeDtypeStruct((3, 8), "int32")
    with ja.backend("cpu"):
        compiled = jax.jit(jax.grad(loss)).lower(*types).compile()
    return compiled.memory_analysis().temp_size_in_bytes >= ROWS


def test_accumulate_works():
    assert not builds_a_table_for_each_read()


def test_accumulate_is_needed_only_for_speed(monkeypatch):
    from jax._src.interpreters.ad import fancy_transposes  # noqa: TID251

    monkeypatch.delitem(fancy_transposes, embedding_p.primitive)
    assert builds_a_table_for_each_read()
    gradient = jax.grad(lambda table: (ja.embedding(table, [0]) + ja.embedding(table, [0])).sum())
    assert gradient(jnp.ones(2)).tolist() == [2, 0]


def while_lowering(observe, flow, check_vma=True):
    """What `observe(ctx)` gives in the rule of a primitive that `flow` calls under shard_map."""
    seen, probe = [], Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    mlir.register_lowering(probe, lambda ctx, x: seen.append(observe(ctx)) or [x], cacheable=False)
    mesh = jax.sharding.AbstractMesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    run = jax.shard_map(
        lambda x, shared: flow(probe.bind, x, shared),
        mesh=mesh,
        in_specs=(P("x"), P()),
        out_specs=P("x"),
        check_vma=check_vma,
    )
    types = [
        jax.ShapeDtypeStruct((4,), "int32", sharding=jax.NamedSharding(mesh, spec))
        for spec in (P("x"), P())
    ]
    jax.jit(run).trace(*types).lower(lowering_platforms=("cpu",))
    (observed,) = seen
    return observed


def branch(f, x, deciding):
    return lax.cond(deciding[0] > 0, f, lambda x: x, x)


def loop(f, x, deciding):
    return lax.fori_loop(0, deciding[0], lambda _, x: f(x), x)


def on_own(flow):
    return lambda f, x, shared: flow(f, x, x)


def in_a_scan(flow):
    return lambda f, x, shared: scan(lambda x: flow(f, x, shared), x, shared)


def scan(f, x, shared):
    return lax.scan(lambda x, _: (f(x), None), x, length=2)[0]


@pytest.mark.parametrize(
    ("flow", "check_vma", "expected"),
    [
        (branch, True, Flow.UNIFORM),
        (loop, True, Flow.UNIFORM),
        (scan, True, Flow.UNIFORM),
        (scan, False, Flow.UNIFORM),
        (on_own(branch), True, Flow.DIVERGENT),
        (on_own(loop), True, Flow.DIVERGENT),
        (in_a_scan(on_own(branch)), True, Flow.DIVERGENT),
        (in_a_scan(loop), False, Flow.UNIFORM),
        (branch, False, Flow.UNIFORM),
        (loop, False, Flow.UNIFORM),
        (on_own(branch), False, Flow.DIVERGENT),
        (in_a_scan(on_own(loop)), False, Flow.DIVERGENT),
    ],
)
def test_enclosing_control_flow_works(flow, check_vma, expected):
    found = while_lowering(lambda ctx: enclosing_control_flow(), flow, check_vma)
    assert found is expected


def in_a_ref(x, shared):
    ref = jax.new_ref(shared)
    ref[:1] = x
    return ref[...]


def carried_late(x, shared):
    """The first of the carry depends on `x` only from the second step on."""
    return lax.scan(lambda c, _: ((c[1], x), None), (shared[:1],) * 2, length=2)[0][0]


def counted_to(limit, x):
    return lax.while_loop(lambda c: c[0] < limit[0], lambda c: (c[0] + 1, c[1] * 2), (0, x))[0]


AGREED = {
    "psum": lambda x, shared: lax.psum(x, "x"),
    "all_gather": lambda x, shared: lax.all_gather(x, "x", tiled=True),
    "jit": lambda x, shared: jax.jit(lambda a, b: (a + 1, b + 1))(x, shared)[1],
    "counter": lambda x, shared: counted_to(shared, x)[None],
}
DIFFERING = {
    "axis_index": lambda x, shared: shared + lax.axis_index("x"),
    "ppermute": lambda x, shared: lax.ppermute(shared, "x", [(0, 1)]),
    "groups": lambda x, shared: lax.psum(x, "x", axis_index_groups=[[0, 1], [2, 3]]),
    "cond": lambda x, shared: branch(jnp.negative, shared, x),
    "checkpoint": lambda x, shared: jax.checkpoint(lambda s: s + lax.axis_index("x"))(shared),
    "own counter": lambda x, shared: counted_to(x, shared)[None],
    "scan": carried_late,
    "ref": in_a_ref,
}


@pytest.mark.parametrize("name", AGREED | DIFFERING)
def test_conditions_are_followed_without_check_vma(name):
    def flow(f, x, shared):
        return branch(f, x, (AGREED | DIFFERING)[name](x, shared))

    found = while_lowering(lambda ctx: enclosing_control_flow(), flow, check_vma=False)
    assert found is (Flow.UNIFORM if name in AGREED else Flow.DIVERGENT)


def test_a_check_is_refused_if_the_enclosing_equations_cannot_be_found(monkeypatch):
    monkeypatch.setattr(workarounds, "equations_being_lowered", list)

    def lookup(mode):
        return lambda f, x, shared: f(ja.embedding(shared, x, out_of_range=mode))

    with ja.backend("cpu"):
        with pytest.raises(ValueError, match=r'embedding: .* version of JAX .*"ignore"'):
            while_lowering(lambda ctx: None, lookup("raise"))
        assert while_lowering(lambda ctx: enclosing_control_flow(), lookup("wrap")) is Flow.UNKNOWN


def test_enclosing_control_flow_is_needed():
    """JAX allows a collective that only some devices reach, and tells a rule nothing of it."""

    def with_collective(f, x, shared):
        return branch(lambda x: f(x) + lax.psum(x, "x"), x, x)

    def context(ctx):
        return str(ctx.name_stack), ctx.avals_in, ctx.module_context.axis_context.manual_axes

    assert while_lowering(context, with_collective) == while_lowering(context, branch)


def widens_the_table(call):
    def write(table, rows):
        return table.at[jnp.array([1, 7])].set(rows)

    types = [jax.ShapeDtypeStruct((rows, 4), "bfloat16") for rows in (ROWS, 2)]
    compiled = jax.jit(lambda *x: call(write, *x), donate_argnums=0).lower(*types).compile()
    return compiled.memory_analysis().temp_size_in_bytes >= ROWS * 4 * 4


def test_on_bits_works():
    assert not widens_the_table(workarounds.on_bits)


def test_on_bits_is_needed():
    assert widens_the_table(lambda move, *arrays: move(*arrays)) == IS_OLDEST_JAX


def scan_equation():
    def run(a, b, c, carry, xs):
        return lax.scan(lambda pair, x: ((pair[1] * a * b * c, x), None), (carry, carry), xs)

    (equation,) = jax.make_jaxpr(run)(*np.ones(4, "float32"), np.ones(5, "float32")).eqns
    return equation


def test_scan_counts_works():
    assert workarounds.scan_counts(scan_equation()) == (3, 2)


def test_scan_counts_is_needed():
    assert ("num_consts" in scan_equation().params) == IS_OLDEST_JAX


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_seal_works(wrap):
    ids = i32([3, -1])
    sealed = wrap(workarounds.seal)(ids)
    assert_equal(workarounds.unseal(sealed, ids.dtype), ids)
    for compute in [lambda x: x * 2, lambda x: x + x, jnp.square, lambda x: x.astype("float32")]:
        # An eager method gives JAX's own message, which the manual quotes with the remedy.
        with pytest.raises(
            (TypeError, ValueError, NotImplementedError),
            match=r"is_leaf|Cannot call abstract method",
        ):
            wrap(compute)(sealed)


def tripled_square(widen):
    return jax.jit(lambda x: widen(x * x * 3))(jnp.bfloat16(80_000))


def test_widen_works():
    assert tripled_square(workarounds.widen) == tripled_square(lambda x: x)


def test_widen_is_needed():
    assert tripled_square(lambda x: x.astype("float32")) != tripled_square(lambda x: x)


def copies_rows(compiled):
    """In a pass of its own, which is not fused with whatever computes them."""
    return bool(
        re.search(rf"%(wrapped_)?copy[.\d]* = f32\[{ROWS},", compiled.as_text().split("ENTRY")[1])
    )


def sum_into(destination, **options):
    """The operands of the custom call, whether it is in place, and the compiled program."""

    def add(x, ids, rows):
        return ja.index_add(destination(x), 0, ids, rows)

    with ja.backend("cpu"):
        lowered = jax.jit(add, **options).lower(jnp.ones((ROWS, 4)), i32([1]), jnp.ones((1, 4)))
    (call,) = [line for line in lowered.as_text().splitlines() if "@jax_aclnn_index_add" in line]
    return '"table ids values"' in call, "output_operand_alias" in call, lowered.compile()


@pytest.mark.parametrize(
    ("destination", "options", "expected"),
    [
        (lambda x: x, {}, (True, False)),
        (lambda x: x, {"donate_argnums": 0}, (True, True)),
        (lambda x: x + 1, {}, (True, True)),
        (jnp.zeros_like, {}, (False, False)),
        (lambda x: jnp.full_like(x, -0.0), {}, (True, True)),
        (lambda x: jnp.full_like(x, 0.5), {}, (True, True)),
    ],
    ids=["argument", "donated", "temporary", "zeros", "negative zeros", "halves"],
)
def test_must_survive_and_is_zeros_work(destination, options, expected):
    *found, compiled = sum_into(destination, **options)
    assert tuple(found) == expected
    assert not copies_rows(compiled)


def test_must_survive_is_needed():
    # A call hides where its result comes from.
    assert copies_rows(sum_into(jax.jit(lambda x: x))[2])


@pytest.mark.parametrize(
    ("change", "donated", "expected"),
    [(lambda x: x, (), 0), (lambda x: x, 0, 1), (lambda x: x + 1, 0, 0)],
    ids=["argument", "donated", "temporary"],
)
def test_may_live_on_works(change, donated, expected):
    keymap = ja.KeyMap(4)

    def insert(state):
        return keymap.insert(jax.tree.map(change, state), ja.keys.encode([1]))

    text = jax.jit(insert, donate_argnums=donated).lower(keymap.init()).as_text()
    assert f"lasting = {expected} " in text


def test_checkpoint_of_works():
    (eqn,), (other,) = (jax.make_jaxpr(f)(1.0).eqns for f in (jax.checkpoint(lax.sin), lax.sin))
    assert "policy" in workarounds.checkpoint_of(eqn) and workarounds.checkpoint_of(other) is None
