"""Notes on array objects, which lead to cheaper ways to compute the same values.

A gradient passes through tree maps on its way to the optimizer, and those keep only its leaves. So
a note is attached to a leaf, by the leaf's `id`. The note is lost when the leaf is copied or leaves
a `jit`. A note may therefore change the speed, but never a value. `tests/sparse/test_purity.py`
turns the notes off, and expects the same bits.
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
