"""Puts a cure into the errors that other libraries give when they take a `RowGrad` for an array.

JAX words those errors, so these are tricks. If one stops working, only a message gets worse, and
`tests/sparse/test_row_grad.py` fails.
"""

import inspect

_CURES = (
    "wrap an optax transformation in ja.optim.lazy, apply updates with ja.optim.apply_updates, "
    "replace MultiSteps by ja.sparse.sum, and in a tree map treat it as a leaf (is_leaf)"
)
_FRAMES_OF_A_TREE_MAP = 7


class NamesCures(type):
    """JAX prints the type when a tree map meets a RowGrad in one tree and an array in another."""

    def __repr__(cls) -> str:
        return f"<class '{cls.__name__}', a sparse gradient: {_CURES}>"


def refuse_norms_of_optax() -> None:
    """Raises if the tree that is being flattened is for optax's clipping or for its norm.

    They would fail on the ids anyway, but outside `jit` only with "Cannot call abstract method".
    """
    frame = inspect.currentframe()
    for _ in range(_FRAMES_OF_A_TREE_MAP):
        if not (frame := frame and frame.f_back):
            return
        module = frame.f_globals.get("__name__", "")
        if module == "optax.transforms._clipping" or (
            frame.f_code.co_name == "tree_norm" and module.startswith("optax.")
        ):
            raise TypeError(
                "optax cannot measure or clip a RowGrad. Wrap the transformation in ja.optim.lazy, "
                "or use ja.optim.clip_by_global_norm or ja.sparse.global_norm."
            )
