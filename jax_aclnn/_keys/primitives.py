"""The primitives of a `KeyMap`. They have C++ kernels and no portable form."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jax_aclnn._core.arrays import replicated
from jax_aclnn._core.partition import Result, Signature, labels
from jax_aclnn._core.primitive import Batch, Operands, Params, Primitive
from jax_aclnn._core.site import Site
from jax_aclnn._core.workarounds import may_live_on

_INT32 = np.dtype("int32")


@dataclasses.dataclass(frozen=True)
class Keyed(Operands):
    keys: Array
    slots: Array
    counters: Array
    held: Array | None = None
    stamps: Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class InsertParams(Params):
    evicts: bool
    admit: float
    lasting: bool = False  # The state is worth moving to huge pages.

    def attributes(self) -> dict[str, int | str]:
        chances = max(round(self.admit * 2**32), 1)
        return {"evicts": self.evicts, "admit": chances, "lasting": self.lasting}


class _OnKeys(Primitive[Keyed, Any]):
    operands = Keyed
    multiple_results = True

    def portable(self, x: Keyed, p: Params) -> list[Array]:
        raise ValueError(
            f"{p.op}: a KeyMap runs only on a CPU device. Put its state there with jax.device_put, "
            "and call it outside the accelerator's jit. ja.HostTables keeps tables there too."
        )

    def batch(self, batch: Batch[Keyed], x: Keyed, p: Params) -> tuple[list[Array], int]:
        return self.one_by_one(batch, x, p)

    def lower(self, site: Site, x: Keyed, p: Params) -> list[Array]:
        if not (site.automatic and site.mesh.auto_axes and site.backend.supports(self.call(x, p))):
            return super().lower(site, x, p)
        names, arrays = x.flatten()
        return site.on_each_device(
            lambda each: site.run(self.call(x.unflatten(names, each), p)),
            [*map(replicated, arrays)],
        )


class FindKeys(_OnKeys):
    name = "find_keys"

    def signature(self, x: Keyed, p: Params) -> Signature:
        ids = Result("ids", x.keys.shape[:-1], _INT32, labels("key", x.keys.ndim - 1))
        operands = {"slots": (None, None), "counters": (None,), "keys": (*ids.labels, None)}
        return Signature(operands, [ids])

    def batch(self, batch: Batch[Keyed], x: Keyed, p: Params) -> tuple[list[Array], int]:
        if batch.maps("slots") or batch.maps("counters"):
            return super().batch(batch, x, p)
        return self(x.but(keys=batch.stacked("keys")), p), 0


class InsertKeys(_OnKeys):
    name = "insert_keys"

    def signature(self, x: Keyed, p: InsertParams) -> Signature:
        arrays, shape = x.by_name(), x.keys.shape[:-1]
        whole = {name: (None,) * array.ndim for name, array in arrays.items()}
        ids = [Result(name, shape, _INT32, (None,) * len(shape)) for name in ("ids", "fresh")]
        state = [Result.replacing(n, arrays[n], whole[n]) for n in arrays if n != "keys"]
        return Signature(whole, ids + state)

    def lower(self, site: Site, x: Keyed, p: Any) -> list[Array]:
        return super().lower(site, x, p.but(lasting=may_live_on(site.values["slots"])))


find_keys_p, insert_keys_p = FindKeys(), InsertKeys()
