"""`accelerate`."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jax_aclnn._accelerate.plan import Plan
from jax_aclnn._accelerate.rewrite import accelerated
from jax_aclnn._core.backend import TARGET_PREFIX
from jax_aclnn._walk import jaxprs, walk
from jax_aclnn._walk.jaxprs import Program


def accelerate(fun: Callable[..., Any]) -> Any:
    """The same function, with its lookups, bags, scatter-adds and message passing on our kernels.

    Results are those of `fun`, up to the order of sums, so no bounds checks are added. It traces
    `fun` on each call, so use it inside `jax.jit`, and `fun` must be one that `jax.jit` can trace.
    The result has a method `explain`, which takes the same arguments and says what became of each
    gather and scatter.

    >>> fast = ja.accelerate(lambda table, ids: table[ids].mean(1))
    >>> table, ids = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]), jnp.array([[0, -1]])
    >>> jax.jit(fast)(table, ids).tolist()
    [[3.0, 4.0]]
    >>> fast.explain(table, ids).splitlines()[-1]
    '  gather of float32[3,2] -> embedding_bag'
    """
    if not callable(fun):
        raise TypeError(f"accelerate: fun must be a function, got a {type(fun).__name__}")

    @functools.wraps(fun, updated=())
    def fast(*args: Any, **kwargs: Any) -> Any:
        call = _Call(fun, args, kwargs)
        result, changes = accelerated(call)
        call.keep(changes)
        return result

    def explain(*args: Any, **kwargs: Any) -> str:
        program, _ = jaxprs.traced(_Call(fun, args, kwargs))
        return "\n".join(_notes(program)) or "It has no gather or scatter."

    fast.explain = explain  # type: ignore[attr-defined]
    return fast


class _Call:
    """A call of the user's function, which also gives the changes to any nnx object in it.

    nnx refuses to change an object inside a newer trace, so the function gets copies.
    """

    def __init__(self, fun: Callable[..., Any], args: Any, kwargs: dict[str, Any]):
        self._nnx: Any = sys.modules.get("flax.nnx")
        if inspect.ismethod(fun):  # As a pytree, it shows the object that it is bound to.
            fun = jax.tree_util.Partial(fun.__func__, fun.__self__)
        self._fun, self._args, self._kwargs = fun, args, kwargs
        self._objects = dict(enumerate(self._objects_in([fun, *args, *kwargs.values()])))

    def _is_stateful(self, x: Any) -> bool:
        return isinstance(x, self._nnx.Pytree | self._nnx.Variable)

    def _objects_in(self, tree: Any) -> list[Any]:
        leaves = jax.tree.leaves(tree, self._is_stateful) if self._nnx else []
        return list(filter(self._is_stateful, leaves))

    def __call__(self) -> tuple[Any, Any]:
        copies = self._objects and self._nnx.clone(self._objects)
        before, unused = self._values(copies), (copies[i] for i in self._objects)

        def with_copies(tree: Any) -> Any:
            if not self._objects_in(tree):  # A map would sort the keys of its dicts.
                return tree
            is_own = self._is_stateful
            return jax.tree.map(lambda x: next(unused) if is_own(x) else x, tree, is_leaf=is_own)

        fun, *args = map(with_copies, (self._fun, *self._args))
        kwargs = {name: with_copies(x) for name, x in self._kwargs.items()}
        try:
            result = fun(*args, **kwargs)
        except Exception as error:
            if type(error).__name__ == "TraceContextError":
                error.add_note("ja.accelerate: pass the nnx module to the function as an argument.")
            raise
        after = self._variables(copies)
        changed = {
            path: x for path, x in after.items() if before.get(path) is not x.get_raw_value()
        }
        return result, changed

    def _variables(self, objects: Any) -> dict[Any, Any]:
        return dict(self._nnx.to_flat_state(self._nnx.state(objects))) if objects else {}

    def _values(self, objects: Any) -> dict[Any, Any]:
        return {path: x.get_raw_value() for path, x in self._variables(objects).items()}

    def keep(self, changes: dict[Any, Any]) -> None:
        if changes:
            self._nnx.update(self._objects, self._nnx.from_flat_state(changes))


def _notes(program: Program) -> Iterator[str]:
    plan = Plan(program)
    for eqn in plan.graph.eqns:
        if note := plan.notes.get(id(eqn)):
            name = eqn.primitive.name.removeprefix(TARGET_PREFIX)
            scope = str(eqn.source_info.name_stack)  # A library's layers all have the same line.
            yield jaxprs.place_of(eqn) + (f", in {scope}" if scope else "")
            yield f"  {name} of {eqn.invars[0].aval.str_short()} -> {note}"
        elif walk.kind_of(eqn):
            for body in jaxprs_in_params(jaxprs.params_of(eqn)):
                yield from _notes(body)
