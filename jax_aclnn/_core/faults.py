"""The texts of the errors that Python raises for bad values. The kernels use the same words."""

from collections.abc import Sequence
from typing import Any

_USUAL_ADVICE = (
    'Pass out_of_range="pad" if -1 is padding, "ignore" to skip every such index, or "wrap" to '
    "take them modulo the size."
)


def place(coordinates: Sequence[Any], feature: str = "") -> str:
    listed = ", ".join(map(str, coordinates))
    position = f"position {listed}" if len(coordinates) == 1 else f"position ({listed})"
    return f"{position} of feature {feature}" if feature else position


def bad_index(index: int, where: str, bound: int, advice: str = "") -> str:
    fault = f"index {index} at {where} is out of range for an axis of size {bound}"
    return f"{fault}. {advice or _USUAL_ADVICE}"


def bad_offset(offset: int, where: str, length: int) -> str:
    rule = f"offsets must start at 0, never decrease and not pass the end of the {length} indices"
    return f"{rule}, got {offset} at {where}"


def bad_row(row: str, is_finite: bool, bits: int) -> str:
    reason = f"past the range of float{4 * bits}" if is_finite else "not finite"
    return f"row {row} of the table is {reason}"
