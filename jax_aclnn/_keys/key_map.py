"""`KeyMap`: an id of its own for each key."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._backends import BACKENDS
from jax_aclnn._backends.placement import computing_on, cpu_device
from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._core.arrays import varying_axes
from jax_aclnn._core.bounds import checked_ids
from jax_aclnn._core.primitive import Params
from jax_aclnn._keys.hashing import ALL_ONES, as_keys
from jax_aclnn._keys.primitives import InsertParams, Keyed, find_keys_p, insert_keys_p

MapState = dict[str, Array]

_MOST_IDS = 2**31 - 2
# The words of "counters" that hold each total, the low one first.
_TOTALS = {"size": slice(0, 1), "evicted": slice(3, 5), "refused": slice(5, 7)}


@dataclasses.dataclass(frozen=True)
class KeyMap:
    """Gives distinct keys distinct ids below `capacity`. It holds no arrays, and runs on the CPU.

    Args:
        capacity: How many keys it can hold, which is the rows of the table that it serves. It is
            at most 2**31 - 2, because ids are int32.
        evict: What a new key gets when the map is full. With None it gets -1. With `"lru"` it takes
            the id of a key that has not been inserted for long.
        admit: The chance that a new key gets in, each time that `insert` sees it.

    >>> keymap = ja.KeyMap(100)
    >>> ids, fresh, state = keymap.insert(keymap.init(), ja.keys.encode([50, 9, 50, None]))
    >>> ids.tolist(), fresh.tolist(), keymap.find(state, ja.keys.encode([9, 12])).tolist()
    ([0, 1, 0, -1], [0, 1, -1, -1], [1, -1])
    """

    capacity: int
    evict: Literal["lru"] | None = dataclasses.field(default=None, kw_only=True)
    admit: float = dataclasses.field(default=1.0, kw_only=True)

    def __post_init__(self) -> None:
        capacity = arguments.as_int("KeyMap", "capacity", self.capacity)
        if not 1 <= capacity <= _MOST_IDS:
            raise ValueError(f"KeyMap: capacity must be from 1 to {_MOST_IDS}, got {capacity}")
        if self.evict not in (None, "lru"):
            raise ValueError(f'KeyMap: evict must be None or "lru", got {self.evict!r}')
        if not (isinstance(self.admit, numbers.Real) and 0 < self.admit <= 1):
            raise ValueError(f"KeyMap: admit must be above 0 and at most 1, got {self.admit!r}")
        object.__setattr__(self, "capacity", capacity)
        object.__setattr__(self, "admit", float(self.admit))

    def init(self) -> MapState:
        """An empty map, as a dict of uint32 arrays on the CPU. Its layout is a stored format."""
        return _on_cpu("KeyMap.init", self._empty)

    def find(self, state: MapState, keys: ArrayInput) -> Array:
        """The int32 id of each key, or -1 if it is absent or missing, which `"pad"` skips."""
        op = "KeyMap.find"
        state = self._checked(op, state)
        x = Keyed(as_keys(op, keys), state["slots"], state["counters"])
        return find_keys_p(x, Params(op=op, backend=BACKENDS["cpu"]))[0]

    def insert(self, state: MapState, keys: ArrayInput) -> tuple[Array, Array, MapState]:
        """Gives ids to new keys, in order of first appearance, and marks the others as used.

        Under `jit`, donate the state. It is then updated in place, and not copied.

        Returns:
            `ids`, as `find` would now give them; `fresh`, which has each id that this call handed
            out at its key's first position, and -1 elsewhere; and the new state.
        """
        op = "KeyMap.insert"
        old = self._checked(op, state)
        keys = _same_on_all_devices(op, as_keys(op, keys))
        x = Keyed(keys, old["slots"], old["counters"], old["keys"], old["stamps"])
        p = InsertParams(op=op, backend=BACKENDS["cpu"], evicts=bool(self.evict), admit=self.admit)
        ids, fresh, *new = insert_keys_p(x, p)
        return ids, fresh, dict(zip(("slots", "counters", "keys", "stamps"), new, strict=True))

    def keys(self, state: MapState) -> Array:
        """The key of each id, as `(capacity, 2)`. That of an unused id is missing."""
        return jnp.copy(self._checked("KeyMap.keys", state)["keys"])  # The state may be donated.

    def stats(self, state: MapState) -> dict[str, Any]:
        """How many keys it holds (`"size"`), has `"evicted"`, and has `"refused"` for lack of room.

        They are Python integers. Under `jit` they are int32 scalars, which stop at `2**31 - 1`.
        """
        counters = self._checked("KeyMap.stats", state)["counters"]
        if isinstance(counters, jax.core.Tracer):
            return {name: _saturated(counters[words]) for name, words in _TOTALS.items()}
        host = np.asarray(counters, "<u4")
        return {name: int.from_bytes(host[words], "little") for name, words in _TOTALS.items()}

    def migrate(self, state: MapState, old: "KeyMap") -> MapState:
        """The state of `old` as a state of this map. Every key keeps its id and its age."""
        op = "KeyMap.migrate"
        if not isinstance(old, KeyMap):
            raise TypeError(f"{op}: old must be a KeyMap, got a {type(old).__name__}")
        if old.capacity > self.capacity:
            raise ValueError(f"{op}: a map cannot shrink from {old.capacity} to {self.capacity}")
        return _on_cpu(op, lambda state: self._refilled(op, state, old), old._as_dict(op, state))

    def _empty(self) -> MapState:
        return {
            name: jnp.full(shape, ALL_ONES if len(shape) == 2 else 0, "uint32")
            for name, shape in self._shapes().items()
        }

    def _refilled(self, op: str, state: MapState, old: "KeyMap") -> MapState:
        state = old._checked(op, state)
        # The ids in use are always the first ones, so inserting their keys in order restores them.
        ids, _, new = _refill(KeyMap(self.capacity), self._empty(), state["keys"])
        if not isinstance(ids, jax.core.Tracer):
            used = np.arange(old.capacity)
            if (np.asarray(ids) != np.where(used < old.stats(state)["size"], used, -1)).any():
                raise ValueError(f"{op}: the state is damaged: its keys do not match its size")
        stamps = jnp.pad(state["stamps"], (0, self.capacity - old.capacity))
        return new | {"stamps": stamps, "counters": jnp.copy(state["counters"])}

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            "counters": (7,),
            "keys": (self.capacity, 2),
            "slots": (8 * self.capacity // 5 + 2, 3),
            "stamps": (self.capacity,),
        }

    def _as_dict(self, op: str, state: Any) -> dict[str, Any]:
        names = list(self._shapes())
        if not isinstance(state, Mapping) or state.keys() != set(names):
            raise TypeError(f"{op}: state must be a dict of {names}, as `init` gives")
        return {name: state[name] for name in names}

    def _checked(self, op: str, state: Any) -> MapState:
        shapes = self._shapes()
        arrays = {k: arguments.as_array(op, k, x) for k, x in self._as_dict(op, state).items()}
        for name, x in arrays.items():
            if x.shape != shapes[name] or x.dtype != np.uint32:
                raise ValueError(
                    f"{op}: for a capacity of {self.capacity}, the state's {name!r} must be uint32 "
                    f"of shape {shapes[name]}, got {x.dtype} of shape {x.shape}. "
                    "Use migrate to grow a map."
                )
        return arrays


_refill = jax.jit(KeyMap.insert, static_argnums=0, donate_argnums=1)


def _on_cpu(op: str, make: Callable[..., MapState], *states: Any) -> MapState:
    """Only beside an accelerator is the result bound to the CPU, which keeps it off a mesh."""
    if (cpu := cpu_device(op)) == jax.local_devices()[0]:
        return make(*states)

    def moved(x: Any) -> Any:
        return jax.device_put(x, cpu) if isinstance(x, Array) else x

    with computing_on(cpu):
        return jax.device_put(make(*jax.tree.map(moved, states)), cpu)


def _same_on_all_devices(op: str, keys: Array) -> Array:
    """Returns `keys`, after a check that the devices of an untyped shard_map agree on them.

    Devices that inserted different keys would give them the same ids. With `check_vma`, JAX itself
    refuses to take such states for one.
    """
    mesh = jax.sharding.get_abstract_mesh()
    manual = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]
    axes = tuple(axis for axis in manual if axis not in varying_axes(lax.axis_index(axis)))
    if not axes or keys.size == 0:
        return keys
    differ = (lax.pmax(keys, axes) != keys).any().astype("uint32")
    p = Params(op=f"{op}, whose keys differ between devices", backend=BACKENDS["cpu"], raises=True)
    advice = (
        "Under pmap or shard_map(check_vma=False), every device must insert the same keys. "
        "Gather them with jax.lax.all_gather, or call insert outside. For a map on each device, "
        "use shard_map(check_vma=True)."
    )
    return keys + checked_ids(differ, 1, 0, p, advice)  # The sum keeps the check in the program.


def _saturated(words: Array) -> Array:
    most = np.uint32(2**31 - 1)
    return jnp.where((words[1:] != 0).any(), most, jnp.minimum(words[0], most)).astype("int32")
