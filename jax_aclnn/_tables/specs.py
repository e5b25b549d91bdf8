"""What a `TableSet` is made of, and the ragged ids that it takes."""

import contextlib
import dataclasses
from typing import get_args

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput
from jax_aclnn._core.dtypes import FLOATS
from jax_aclnn._ops.feature_bags import Pooling


@dataclasses.dataclass(frozen=True)
class Table:
    """The shape and the float dtype of one table of a `TableSet`."""

    rows: int
    width: int
    dtype: DTypeLike = "float32"

    def __post_init__(self) -> None:
        for name in ("rows", "width"):
            if (size := arguments.as_int("Table", name, getattr(self, name))) < 1:
                raise ValueError(f"Table: {name} must be at least 1, got {size}")
            object.__setattr__(self, name, size)
        with contextlib.suppress(TypeError):
            # NumPy reads None as float64.
            if self.dtype is not None and (dtype := np.dtype(self.dtype)) in FLOATS:
                object.__setattr__(self, "dtype", dtype)
                return
        raise TypeError(
            f"Table: dtype must be one of {', '.join(map(str, FLOATS))}, got {self.dtype!r}"
        )


@dataclasses.dataclass(frozen=True)
class Feature:
    """An input of a `TableSet`: the table that its ids name, and how their rows are pooled.

    `"mean"` divides their sum by the sum of their weights, and `"sqrtn"` by the root of the sum of
    the weights' squares. Weights default to 1, and a zero divisor gives 0. None pools nothing.
    """

    table: str
    mode: Pooling | None = "mean"

    def __post_init__(self) -> None:
        if self.mode is not None:
            arguments.check_choice("Feature", "mode", self.mode, get_args(Pooling))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """A batch of bags of different sizes: example i has `ids[offsets[i]:offsets[i + 1]]`.

    The `batch + 1` offsets may end before the ids do, which pads the ids to a static shape.
    `weights` has a differentiable factor for each id.
    """

    ids: ArrayInput
    offsets: ArrayInput
    weights: ArrayInput | None = None
