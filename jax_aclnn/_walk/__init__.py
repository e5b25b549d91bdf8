"""The walk through traced programs that `ja.sparse.grad`, `ja.guard` and `ja.accelerate` share."""
