"""Notes on array objects, which lead to cheaper ways to compute the same values.

Between a gradient and its optimizer lie tree maps, which keep nothing but the leaves. A note rides
on a leaf, and is lost with it at a copy or at the end of a `jit`. So no value may depend on a note:
`tests/sparse/test_purity.py` turns them off, and gets the same bits.
"""

import weakref
from typing import TypeVar

Note = TypeVar("Note")

_NOTES: dict[int, tuple["weakref.ref[object]", object]] = {}


def remember(array: object, note: object) -> None:
    """The note lasts as long as the array, so it must not refer to that array."""
    key, notes = id(array), _NOTES
    notes[key] = weakref.ref(array, lambda _: notes.pop(key, None)), note


def recall(array: object, kind: type[Note]) -> Note | None:
    _, note = _NOTES.get(id(array), (None, None))
    return note if isinstance(note, kind) else None
