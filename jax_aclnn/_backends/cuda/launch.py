"""One launch of a job of `cpp/cuda/kernels/`, as a custom call."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from jax_aclnn._backends.extension import native
from jax_aclnn._core.backend import Call
from jax_aclnn._core.partition import Result

# Arrays and numbers by the name of the job's field. None leaves one absent.
Fields = Mapping[str, Any]

_BYTES_PER_THREAD = 16
# The fields that jobs read or write a whole chunk at a time. Only their alignment matters.
_PACKED = {
    *("table", "old_table", "codes", "values", "rows", "pooled", "merged", "states"),
    *("pieces", "small_pieces", "large_pieces", "sender_keys", "receiver_keys"),
}


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Launches jobs on `groups` arrays whose rows are `chunks` times `lanes` wide."""

    op: str
    groups: int = 1
    chunks: int = 1
    lanes: int = 1

    @classmethod
    def for_rows(cls, op: str, groups: int, width: int, itemsize: int) -> "Launcher":
        lanes = math.gcd(width, _BYTES_PER_THREAD // itemsize)
        return cls(op, groups, width // lanes, lanes)

    @property
    def width(self) -> int:
        return self.chunks * self.lanes

    def one_thread_each(self) -> "Launcher":
        return dataclasses.replace(self, chunks=1)

    def __call__(
        self, job: str, items: int, fields: Fields, results: Sequence[Result]
    ) -> list[Array]:
        """A result overwrites the field of its name, if there is one."""
        box = {"groups": self.groups, "items": items, "chunks": self.chunks}
        numbers = box | {name: x for name, x in fields.items() if isinstance(x, int)}
        arrays = {name: x for name, x in fields.items() if name not in numbers}
        results = [result._replace(replaces=result.name) for result in results]
        buffers = [(name, x.dtype) for name, x in arrays.items() if hasattr(x, "dtype")]
        written = [(result.name, result.dtype) for result in results]
        packed = [name for name in dict(buffers + written) if name.partition("[")[0] in _PACKED]
        attributes = {
            "job": job,
            "lanes": self.lanes,
            "numbers": " ".join(numbers),
            "packed": " ".join(packed) if self.lanes > 1 else "",
            "kernel": _key(job, self.lanes, buffers, written, list(numbers)),
        }
        return Call("launch", self.op, arrays, results, numbers | attributes).emit("launch_cuda")


def scratch(name: str, *shape: int, dtype: Any = "float32") -> Result:
    """XLA owns it, because a launch that is captured in a graph may not allocate."""
    return Result(name, shape, np.dtype(dtype), ())


def _key(*parts: Any) -> int:
    """Stands for all that a kernel's source depends on, so that a launch need not write it."""
    digest = hashlib.sha256(_headers_digest() + repr(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


@functools.cache
def _headers_digest() -> bytes:
    """Keeps JAX's persistent cache from giving one release's launches to another's kernels."""
    return hashlib.sha256(repr(native.cuda_headers()).encode()).digest()
