"""`HostTables`: a `TableSet` and its optimizer on the CPU, for a model on another device."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn import optim, sparse
from jax_aclnn._backends.placement import cpu_device
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._core.interrupts import uninterrupted
from jax_aclnn._tables import initial
from jax_aclnn._tables.table_set import FeatureIds, TableSet, check_names

# The shards of an array, by where each starts.
_Pieces = dict[tuple[int, ...], Array]


class _Update(NamedTuple):
    batch: FeatureIds
    gradients: Mapping[str, _Pieces]
    key: Array | None


class HostTables:
    """Keeps tables in host memory, and trains them there in place. Only rows cross to the model.

    Threads may share it, and Ctrl-C leaves it as it was before or after a whole update.

    Args:
        tables: A `TableSet`.
        optimizer: One that takes sparse gradients, such as those of `ja.optim`.
        params: The set's parameters, which are copied. Or a random key, from which they are made
            on the host.
        state: The optimizer's state, which is copied too. By default it starts afresh.
        to: The device or the sharding that `lookup` sends rows to. By default, JAX's first device.
        out_of_range: As in `TableSet.lookup`.
        donate: Takes over `params` and `state` with no copy. They must not be used again.

    >>> tables = ja.TableSet({"t": ja.Table(2, 1)}, {"f": ja.Feature("t")})
    >>> host = ja.HostTables(tables, ja.optim.sgd(0.5), tables.pack({"t": [[2], [4]]}))
    >>> host.update({"f": [1]}, jax.grad(lambda rows: rows["f"].sum())(host.lookup({"f": [1]})))
    >>> tables.unpack(host.params)["t"].tolist()
    [[2.0], [3.5]]
    """

    def __init__(
        self,
        tables: TableSet,
        optimizer: Any,
        params: Any,
        state: Any = None,
        *,
        to: Any = None,
        out_of_range: OutOfRange = "raise",
        donate: bool = False,
    ):
        op = "HostTables"
        if not isinstance(tables, TableSet):
            raise TypeError(f"{op}: tables must be a TableSet, got a {type(tables).__name__}")
        if not (to is None or isinstance(to, jax.Device | jax.sharding.Sharding)):
            raise TypeError(f"{op}: to must be a device or a sharding, got {to!r}")
        if jax.process_count() > 1:
            raise ValueError(
                f"{op}: it works in one process only, as each would train its own copy"
            )
        arguments.check_out_of_range(op, out_of_range)
        self._tables, self._mode = tables, out_of_range
        self._to, self._cpu = to or jax.devices()[0], cpu_device(op)
        self._lock = threading.Lock()  # It guards `_arrays`, `_steps` and `_pending`.
        self._pending: _Update | None = None
        self._lookup = jax.jit(functools.partial(tables.lookup, out_of_range=out_of_range))
        self._step = jax.jit(functools.partial(_step, self._lookup, optimizer), donate_argnums=0)
        self._reset = jax.jit(functools.partial(_reset, tables, optimizer), donate_argnums=0)
        with self._on_host(op):
            if isinstance(params, Mapping):
                params = tables._stored(op, self._own(params, donate))
            else:
                key = self._own(_as_key(op, "params must be a dict or", params))
                params = initial.arrays(key, tables._stacks, fused=True)
            for name, array in params.items():
                if not isinstance(array, Array):
                    raise TypeError(f"{op}: the table {name!r} is quantized, so it cannot train")
            if state is not None:
                _check_state(op, state, jax.eval_shape(optimizer.init, params))
            state = jax.jit(optimizer.init)(params) if state is None else self._own(state, donate)
            self._arrays = jax.device_put((params, state), self._cpu)
        self._types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), params)
        self._steps = _steps_taken(self._arrays[1])

    @property
    def params(self) -> dict[str, Array]:
        """The arrays themselves, on the CPU. The next `update` or `reset_rows` consumes them."""
        with self._current("HostTables.params"):
            return dict(self._arrays[0])

    @property
    def state(self) -> Any:
        """The optimizer's state. Like `params`, it is valid until the next change."""
        with self._current("HostTables.state"):
            return self._arrays[1]

    def lookup(self, batch: FeatureIds) -> dict[str, Array]:
        """What `TableSet.lookup` gives after all the updates so far, on its way to `to`."""
        op = "HostTables.lookup"
        with self._on_host(op):
            batch = self._tables._checked(op, batch, self._mode)
            with self._current(op):
                rows = self._lookup(self._arrays[0], batch)
            rows = jax.device_put(rows, self._to)
        return {name: rows[name] for name in self._tables.features}

    def update(
        self,
        batch: FeatureIds,
        row_gradients: Mapping[str, ArrayInput],
        *,
        key: Array | None = None,
    ) -> None:
        """One step of the optimizer, from the gradients of what `lookup(batch)` gave.

        If they are still being computed it returns at once, and the next call takes the step. If
        computing them fails, that call raises the error, and the tables stay as they were.

        Half types are rounded up or down at random, so that small steps add up. The randomness
        comes from the count of steps, or from `key` if one is given.
        """
        op = "HostTables.update"
        with self._on_host(op):
            batch = self._tables._checked(op, batch, self._mode)
            check_names(op, "gradient of feature", row_gradients, self._tables.features)
            rows = self._lookup.eval_shape(self._types, batch)
            pieces = {
                name: _pieces(op, f"the gradient of feature {name!r}", row_gradients[name], x.shape)
                for name, x in rows.items()
            }
            if key is not None:
                # A key that is made on the model's device may be queued behind the model.
                key = _as_key(op, "key must be", key)
                key = key.addressable_data(0) if isinstance(key, Array) else jnp.array(key)
            sent = pieces, key
            awaited = jax.tree.leaves((pieces, jax.tree.map(jax.random.key_data, key)))
            is_ready = all(x.is_ready() for x in awaited)
            if not is_ready:
                # The caller may reuse the batch, or donate the rest, before they are read.
                batch, sent = jax.tree.map(np.array, batch), jax.tree.map(_fetching, sent)
            with self._current(op):
                self._pending = _Update(batch, *sent)
                if is_ready:
                    self._catch_up()

    def reset_rows(self, key: Array, ids: Mapping[str, ArrayInput]) -> None:
        """Gives rows new values and a fresh state. The arguments are those of `init_rows`."""
        op = "HostTables.reset_rows"
        check_names(op, "table", ids, (), self._tables.tables)
        ids = {
            name: arguments.ids_on_host(op, f"the ids of {name!r}", x).copy()
            for name, x in ids.items()
        }
        for name, own in ids.items():
            rows = self._tables.tables[name].rows
            if (bad := own[(own < -1) | (own >= rows)]).size:
                raise ValueError(
                    f"{op}: index {bad[0]} is out of range for {name!r}, of {rows} rows"
                )
        with self._on_host(op):
            key = self._own(_as_key(op, "key must be", key))
            with self._current(op), uninterrupted():
                self._arrays = self._reset(self._arrays, key, ids)

    @contextlib.contextmanager
    def _current(self, op: str) -> Iterator[None]:
        """Keeps other threads out, with every update so far applied to the arrays."""
        with self._lock:
            if self._pending is not None:
                with self._on_host(op):
                    self._catch_up()
            yield

    def _catch_up(self) -> None:
        assert self._pending is not None
        batch, *sent = self._pending
        try:
            # A step that was given a failed array would lose the tables that are donated to it.
            gradients, key = jax.device_put(jax.block_until_ready(sent), self._cpu)
            with uninterrupted():
                steps = np.uint32(self._steps % 2**32)
                self._arrays = self._step(self._arrays, batch, gradients, key, steps)
                self._steps, self._pending = self._steps + 1, None
        except Exception:
            self._pending = None
            raise

    @contextlib.contextmanager
    def _on_host(self, op: str) -> Iterator[None]:
        try:
            without_mesh = jax.set_mesh(None)
        except ValueError:
            raise TypeError(
                f"{op}: it holds state, so call it outside jit, grad and vmap"
            ) from None
        with without_mesh, jax.default_device(self._cpu):
            yield

    def _own(self, tree: Any, is_donated: bool = False) -> Any:
        """In memory that XLA may update in place, which NumPy's is not."""

        def owned(x: Any) -> Array:
            moved = jax.device_put(x, self._cpu)
            return moved if is_donated and isinstance(x, Array) else jnp.copy(moved)

        return jax.tree.map(owned, tree)


def _steps_taken(state: Any) -> int:
    """The optimizer's count, so that a run that resumes rounds as an unbroken one would."""
    scalars = [x for x in jax.tree.leaves(state) if x.shape == ()]
    return max((int(x) for x in scalars if jnp.issubdtype(x.dtype, jnp.integer)), default=0)


def _fetching(piece: Array) -> Array:
    """A copy that sets out for the host as soon as it has been computed."""
    with jax.default_device(piece.device):
        copy = jnp.copy(piece)
    copy.copy_to_host_async()
    return copy


def _as_key(op: str, rule: str, key: Any) -> Any:
    dtype = getattr(key, "dtype", np.dtype(object))
    if not (jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32):
        raise TypeError(f"{op}: {rule} a random key, got {type(key).__name__}")
    return key


def _check_state(op: str, state: Any, expected: Any) -> None:
    given, wanted = (jax.tree.map(np.shape, tree) for tree in (state, expected))
    if given != wanted:
        raise ValueError(f"{op}: state must have the shapes {wanted}, got {given}")


def _pieces(op: str, name: str, gradient: ArrayInput, shape: tuple[int, ...]) -> _Pieces:
    """The shards of a checked gradient. JAX would wait for a whole array before it moved it."""
    if isinstance(gradient, np.ndarray):
        gradient = gradient.copy()  # JAX may read it later, when the caller has reused it.
    gradient = arguments.as_floats(op, name, gradient)
    if gradient.shape != shape:
        raise ValueError(f"{op}: {name} must have shape {shape}, got {gradient.shape}")
    if gradient.is_deleted():
        raise ValueError(f"{op}: {name} has been deleted or donated")
    if len(gradient.sharding.device_set) == 1:
        return {(0,) * len(shape): gradient}
    shards = gradient.addressable_shards
    return {tuple(axis.start or 0 for axis in shard.index): shard.data for shard in shards}


def _step(
    lookup: Any,
    optimizer: Any,
    arrays: Any,
    batch: FeatureIds,
    gradients: Mapping[str, _Pieces],
    key: Array | None,
    steps: Array,
) -> Any:
    def paired(params: Any) -> Array:
        """Its gradient by the rows is the given one. Its value is never computed."""
        total = jnp.zeros((), "float32")
        for name, rows in lookup(params, batch).items():
            whole = jnp.zeros_like(rows)
            for start, piece in gradients[name].items():
                whole = jax.lax.dynamic_update_slice(whole, piece.astype(rows.dtype), start)
            total += (rows * whole).sum().astype("float32")
        return total

    params, state = arrays
    updates, state = optimizer.update(sparse.grad(paired, strict=True)(params), state, params)
    key = jax.random.key(steps, impl="threefry2x32") if key is None else key
    return optim.apply_updates(params, updates, key=key), state


def _reset(tables: TableSet, optimizer: Any, arrays: Any, key: Array, ids: Any) -> Any:
    params, state = arrays
    return optim.reset_rows(optimizer, params, state, tables.init_rows(key, ids))
