"""Makes an optimizer of a rule, for trees of gradients that are dense or `RowGrad`s."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._core import shortcuts
from jax_aclnn._core.arguments import check_dtype
from jax_aclnn._core.dtypes import FLOATS, HALVES, INEXACT, widened
from jax_aclnn._core.workarounds import widen
from jax_aclnn._ops.terms import term_params
from jax_aclnn._optim import settings
from jax_aclnn._optim.rules import SGD, Named, Rule, State
from jax_aclnn._optim.step import StepOperands, StepParams, take_step
from jax_aclnn._optim.updates import as_array, dtype_of_update
from jax_aclnn._sparse.donation import replacing
from jax_aclnn._sparse.row_grad import (
    RowGrad,
    has_no_ids,
    ids_leaf,
    is_row_grad,
    table_of,
    terms_of,
    with_values,
)

Settings = Mapping[str, Any]


class Transformation(NamedTuple):
    init: Callable[[Any], Any]
    update: Callable[..., tuple[Any, Any]]


class SparseChange(NamedTuple):
    """A note on a new state: it differs from the old one only at the rows of these ids."""

    old: "weakref.ref[Array]"
    ids: "weakref.ref[Array]"

    @classmethod
    def note(cls, old: Array, new: Array, gradient: RowGrad) -> None:
        shortcuts.remember(new, cls(weakref.ref(old), weakref.ref(ids_leaf(gradient))))


def optimizer(
    op: str,
    rule: Rule,
    state_type: Callable[..., Any],
    learning_rate: settings.Rate,
    settings_at: Callable[[Array, Array, bool], Settings],
    weight_decay: Any = None,
    **initial: Any,
) -> Transformation:
    """The optimizer that applies `rule` to each gradient.

    `settings_at(rate, count, is_dense)` gives the rule's settings for one step. `count` is 1 on the
    first step. `initial` holds the arguments that the rule's `State.initial` fields name.
    """
    weight_decay = settings.checked(op, "weight_decay", 0 if weight_decay is None else weight_decay)
    initial = {name: settings.checked(op, name, value) for name, value in initial.items()}

    def rate_at(count: Array) -> Array:
        return jnp.asarray(settings.rate_at(op, learning_rate, count), float)

    def init(params: Any) -> Any:
        count = jnp.zeros((), "int32")

        def start(state: State, param: Any) -> Array:
            check_dtype(op, "each parameter", param := jnp.asarray(param), FLOATS)
            if state.from_weights:
                return _first_state(rule, param, settings_at(rate_at(count), count + 1, True))
            if state.per_row and param.ndim > 1:  # Only the sum's shape and sharding are used.
                param = param.sum(tuple(range(1, param.ndim)))
            return jnp.full_like(param, initial.get(state.initial or "", 0), widened(param.dtype))

        trees = {s.field: jax.tree.map(lambda x, s=s: start(s, x), params) for s in rule.state}
        return state_type(count=count, **trees)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        rate = rate_at(state.count)
        count = jnp.minimum(state.count, jnp.iinfo("int32").max - 1) + 1
        decays = not settings.is_zero(weight_decay)
        decay = {"decay": rate * jnp.asarray(weight_decay, float)} if decays else {}
        if params is None and rule.needs_weights(decay):
            needs = "weight_decay needs" if decay else "it needs"
            raise ValueError(f"{op}: {needs} the params, as update's third argument")
        structure: Any
        grads, structure = jax.tree.flatten(updates, is_row_grad)
        tables = _parameters_of(structure, params, needed=rule.needs_weights(decay))
        old = {s.name: structure.flatten_up_to(getattr(state, s.field)) for s in rule.state}
        chosen = {
            dense: {**settings_at(rate, count, dense), **decay}
            for dense in {not is_row_grad(g) for g in grads}
        }
        results = []
        for i, (g, table) in enumerate(zip(grads, tables, strict=True)):
            own = {name: as_array(arrays[i]) for name, arrays in old.items()}
            results.append(_step(op, rule, g, table, own, chosen[not is_row_grad(g)]))
        trees = {
            s.field: structure.unflatten(new[s.name] for _, new in results) for s in rule.state
        }
        return structure.unflatten(step for step, _ in results), state_type(count=count, **trees)

    return Transformation(init, update)


@functools.partial(jax.jit, static_argnums=0)  # So that an eager call makes no temporary tables.
def _first_state(rule: Rule, param: Array, chosen: Settings) -> Array:
    dtype = widened(param.dtype)
    named = {name: jnp.asarray(value, dtype) for name, value in chosen.items()}
    return rule.first_state({**named, "weights": widen(param).astype(dtype)})


def _parameters_of(structure: Any, params: Any, *, needed: bool) -> list[Array | None]:
    """The parameter of each gradient. Unless `needed`, a missing or unusable one gives None."""
    try:
        leaves = structure.flatten_up_to(params)
    except ValueError:
        if needed:
            raise
        return [None] * structure.num_leaves
    return [as_array(x) if needed else x if isinstance(x, Array) else None for x in leaves]


def _step(
    op: str, rule: Rule, gradient: Any, param: Array | None, state: Named, chosen: Settings
) -> tuple[Array | RowGrad, Named]:
    gradient = gradient if is_row_grad(gradient) else as_array(gradient)
    for each in rule.state:
        shape = gradient.shape[:1] if each.per_row else gradient.shape
        if state[each.name].shape != shape:
            raise ValueError(
                f"{op}: a gradient of shape {gradient.shape} needs state of shape {shape}, "
                f"got {state[each.name].shape}"
            )
    if param is not None and param.shape != gradient.shape:
        if rule.needs_weights(chosen):
            raise ValueError(
                f"{op}: got a gradient of shape {gradient.shape} for a parameter of {param.shape}"
            )
        param = None
    step = _sparse_step if is_row_grad(gradient) else _dense_step
    return step(op, rule, gradient, param, state, chosen)


def _dense_step(
    op: str, rule: Rule, gradient: Any, param: Array | None, state: Named, chosen: Settings
) -> tuple[Array, Named]:
    if not state:
        check_dtype(op, "each gradient", gradient, INEXACT)
    dtype = next((x.dtype for x in state.values()), widened(gradient.dtype))
    named = {name: jnp.asarray(value, dtype) for name, value in chosen.items()}
    if param is not None and rule.needs_weights(chosen):
        named["weights"] = widen(param).astype(dtype)
    step, state = rule.step(widen(gradient).astype(dtype), {**named, **state}, 0)
    wanted = dtype_of_update(gradient, param) if gradient.dtype in INEXACT else dtype
    return step.astype(wanted), state


def _sparse_step(
    op: str, rule: Rule, gradient: Any, table: Array | None, state: Named, chosen: Settings
) -> tuple[RowGrad, Named]:
    wanted = dtype_of_update(gradient, table)
    if widened(wanted) != widened(gradient.dtype) and not state:
        gradient = gradient.astype(wanted)
    dtype = widened(gradient.dtype)
    for x in state.values():
        if x.dtype != dtype:
            raise TypeError(f"{op}: {gradient} needs state of dtype {dtype}, got {x.dtype}")
    named = {name: jnp.asarray(value, dtype) for name, value in chosen.items()}
    terms = terms_of(gradient)
    only_scales = rule is SGD and "decay" not in named
    if only_scales and gradient.dtype not in HALVES and terms.factor is None:
        return gradient * -named["rate"], {}  # apply_updates then visits each row just once.
    wanted = wanted if widened(wanted) == dtype else dtype
    if has_no_ids(gradient):
        return gradient.astype(wanted), state
    p = StepParams(
        **vars(term_params(gradient, op)), rule=rule, step_dtype=wanted, wanted=("steps",)
    )
    # With the table, the update need never be stored, nor sent between devices.
    table = table_of(gradient) if table is None else table
    results = take_step(StepOperands(**terms.by_name(), table=table, named={**named, **state}), p)
    for name, old in state.items():
        results[name] = replacing(old, results[name])
        SparseChange.note(old, results[name], gradient)
    applied = (table, results["table"]) if table is not None and "table" in results else None
    return with_values(gradient, results["steps"], applied), results
