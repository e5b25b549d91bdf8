"""Sparse gradients: their type, how they are found, and the primitives that act on them."""
