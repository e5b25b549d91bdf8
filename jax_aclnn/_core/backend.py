"""What the lowering asks of a back end."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import numpy as np
from jax import Array

from jax_aclnn._core.arrays import vary_alike
from jax_aclnn._core.partition import Result

TARGET_PREFIX = "jax_aclnn_"


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of a handler. `cpp/args/` has the names of each one's operands and attributes.

    An attribute is a text, an integer or a tuple of integers.
    """

    handler: str
    op: str  # The public function, for errors.
    operands: Mapping[str, Array | Sequence[Array] | None]
    results: Sequence[Result]  # Each overwrites the operand that it replaces, if that is present.
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    can_raise: bool = False  # Its handler checks ids or offsets, or reports what a check has found.

    def present(self) -> list[tuple[str, Array]]:
        return [(name, x) for name, value in self.operands.items() for x in jax.tree.leaves(value)]

    def array(self, operand: str) -> Array:
        (value,) = jax.tree.leaves(self.operands[operand])
        return value

    def number(self, attribute: str) -> int:
        return int(self.attributes[attribute])

    def with_operands(self, **operands: Array | None) -> "Call":
        return dataclasses.replace(self, operands={**self.operands, **operands})

    def with_attributes(self, **attributes: Any) -> "Call":
        return dataclasses.replace(self, attributes={**self.attributes, **attributes})

    def emit(self, target: str) -> list[Array]:
        """The results, from the custom call `jax_aclnn_<target>`."""
        names = [name for name, _ in self.present()]
        texts = {
            "op": self.op,
            "operands": " ".join(names),
            "results": " ".join(result.name for result in self.results),
        }
        attributes = {
            key: value if isinstance(value, str) else np.array(value, "int64")[()]
            for key, value in {**self.attributes, **texts}.items()
        }
        call = jax.ffi.ffi_call(
            TARGET_PREFIX + target,
            [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in self.results],
            input_output_aliases={
                names.index(result.replaces): i
                for i, result in enumerate(self.results)
                if result.replaces in names
            },
        )
        return list(call(*vary_alike([x for _, x in self.present()]), **attributes))


class Work(NamedTuple):
    """A call that XLA could compute instead of a kernel, as the choice between the two sees it."""

    kind: Literal["stream", "copy", "read", "add", "pool"]
    moved: int  # The bytes that it streams through, or reads or adds by id.
    width: int  # How many elements lie together, or belong to one id.
    filled: int = 0  # The bytes of the zeros or the copy that it adds to.
    # Whether XLA keeps the values that the manual promises. If not, it may reorder a sum.
    is_exact: bool = True
    table: int = 0  # The bytes of the table that it reads.
    is_one_row: bool = False


@dataclasses.dataclass(frozen=True)
class Target:
    """What a program is being lowered for."""

    platform: str
    exported: bool  # By jax.export, which refuses custom calls unless it is told to allow them.
    symbolic: bool  # The operands have symbolic sizes, as only an export can.
    runs_here: bool  # This process can run it, so it may hold a callback.
    op: str  # The public function that the call comes from.


class Backend:
    """A way to lower the primitives. This one has no handlers, so every op takes its portable form.

    The portable form of an op may bind other primitives, which the back end is asked about in turn.
    """

    name: ClassVar[str]
    # Whether it has the handler "report".
    raises: ClassVar[bool] = False
    # Whether a bad id leaves NaN or the like in the result, because it may go unreported.
    marks: ClassVar[bool] = True
    # If so, only "raise" and "pad" check anything, and do it apart from the kernels. If not, a back
    # end that raises also has "check_index", and its kernels check their own ids.
    waits_to_raise: ClassVar[bool] = False
    # Whether it has the handler "after", with which reads of a table can precede its update.
    orders_reads: ClassVar[bool] = False

    def on(self, target: Target) -> "Backend":
        """The back end that stands in for this one there."""
        return self

    def checks(self, *, asked_to_raise: bool) -> bool:
        """Whether it raises for bad offsets, and for bad ids if it is asked to."""
        return self.raises and (asked_to_raise or not self.waits_to_raise)

    def supports(self, call: Call) -> bool:
        return False

    def faster_for(self, call: Call, work: Work) -> "Backend | None":
        """For a call that it supports: a back end on which the portable form would be faster."""
        return None

    def run(self, call: Call) -> list[Array]:
        """The results of a call that it supports."""
        raise NotImplementedError

    def note_portable(self, call: Call) -> None:
        """Hears that the call takes its portable form."""

    def describe(self) -> dict[str, object]:
        """Its entries in `ja.info()`."""
        return {}

    def __repr__(self) -> str:
        return self.name
