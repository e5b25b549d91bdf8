"""What a `TableSet` is made of, and the ragged ids that it takes."""

import contextlib
import dataclasses
from typing import Any, get_args

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import ArrayInput, OutOfRange
from jax_aclnn._core.dtypes import FLOATS
from jax_aclnn._ops.feature_inputs import Pooling
from jax_aclnn._tables import lists

_MOST_VALUES = 2**48


@dataclasses.dataclass(frozen=True)
class Table:
    """The shape and the float dtype of one table of a `TableSet`.

    Tables of different groups lie in different arrays, so each group can have its own optimizer.

    >>> ja.Table(1000, 16, "bfloat16", group="users").width
    16
    """

    rows: int
    width: int
    dtype: DTypeLike = "float32"
    group: str | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        # Checkpoints turn the key of an array into the name of a file or into part of a path.
        if self.group is not None and not (
            isinstance(self.group, str) and self.group and "/" not in self.group
        ):
            raise ValueError(
                f"Table: group must be None, or a name with no '/', got {self.group!r}"
            )
        for name in ("rows", "width"):
            if (size := arguments.as_int("Table", name, getattr(self, name))) < 1:
                raise ValueError(f"Table: {name} must be at least 1, got {size}")
            object.__setattr__(self, name, size)
        if self.rows * self.width > _MOST_VALUES:
            raise ValueError(
                f"Table: {self.rows} rows of width {self.width} are past the limit of 2**48 values "
                "for a table, or for the tables that share an array"
            )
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
    `out_of_range` overrides that of the call, for this feature.

    >>> feature = ja.Feature("t", "sum", out_of_range="pad")
    >>> tables = ja.TableSet({"t": ja.Table(2, 1)}, {"f": feature})
    >>> tables.lookup(tables.pack({"t": [[1], [2]]}), {"f": [[1, 1, -1]]})["f"].tolist()
    [[4.0]]
    """

    table: str
    mode: Pooling | None = "mean"
    out_of_range: OutOfRange | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.table, str):
            raise TypeError(f"Feature: table must be a name, got a {type(self.table).__name__}")
        if self.out_of_range is not None:
            arguments.check_out_of_range("Feature", self.out_of_range)
        if self.mode is not None:
            arguments.check_choice("Feature", "mode", self.mode, get_args(Pooling))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """A batch of bags of different sizes: example i has `ids[offsets[i]:offsets[i + 1]]`.

    The `batch + 1` offsets may end before the ids do, which pads the ids to a static shape.
    `weights` has a differentiable factor for each id.

    A batch in `n` shards has ids of `(n, size)` and offsets of `(n, batch / n + 1)`, which count
    within their own shard.

    >>> ja.Ragged.from_lists([[5], [], [7, 9]]).offsets.tolist()
    [0, 1, 1, 3]
    """

    ids: ArrayInput
    offsets: ArrayInput
    weights: ArrayInput | None = None

    @classmethod
    def from_lists(
        cls,
        column: Any,
        *,
        size: int | None = None,
        weights: Any = None,
        shards: int | None = None,
        keys: bool = False,
    ) -> "Ragged":
        """A column with a list of ids for each example, as NumPy arrays. It runs on the host.

        Args:
            column: Lists of lists, a list column of pandas, Arrow or polars, or a SciPy CSR matrix,
                whose values become the weights. A null list is empty.
            size: Pads the ids, or those of each shard, to this length, so that `jit` compiles once.
            weights: A column like `column`, with a weight for each id.
            shards: Cuts the batch into this many equal parts, along a new first axis.
            keys: If true, the lists hold what `ja.keys.encode` takes, and `ids` holds their keys.
                Hash or map those, and pass the result to `with_ids`.

        >>> ragged = ja.Ragged.from_lists([[0, 2], None, [1]], size=4)
        >>> ragged.ids.tolist(), ragged.offsets.tolist()
        ([0, 2, 1, 0], [0, 2, 2, 3])
        """
        return cls(*lists.ragged_arrays(column, size, weights, shards, keys))

    def with_ids(self, ids: ArrayInput) -> "Ragged":
        """The same bags and weights, with other ids.

        >>> tags = ja.Ragged.from_lists([["a"], [], ["a"]], keys=True)
        >>> tags.with_ids(ja.keys.hash(tags.ids, 1000)).ids.tolist()
        [831, 831]
        """
        return dataclasses.replace(self, ids=ids)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TableView:
    """One table of a `TableSet`, in the array that it shares. `TableSet.view` makes one."""

    array: Any  # An array or a `QuantizedTable`.
    first_row: int = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        if not hasattr(self.array, "shape"):  # A tree map may have put anything in its place.
            return f"TableView(array={self.array!r})"
        bits = getattr(self.array, "bits", None)
        kind = f"bits={bits}" if bits else f"dtype={self.array.dtype}"
        return f"TableView(shape={(self.rows, self.array.shape[-1])}, {kind})"
