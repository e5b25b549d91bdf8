"""Retrieval in plain NumPy."""

import numpy as np


def small_integers(rng, *shape):
    """Every order of summing these is exact, and their scores have many ties."""
    return rng.integers(-3, 4, shape).astype("float32")


def top_k(table, queries, k, bias=0, exclude=None):
    with np.errstate(invalid="ignore"):
        every = np.float64(queries) @ np.float64(table).T + bias
    scores, ids = np.full((len(queries), k), -np.inf, "f4"), np.full((len(queries), k), -1, "i4")
    for i, own in enumerate(every):
        order = np.argsort(-own, kind="stable")
        order = order[(own[order] > -np.inf) & ~np.isin(order, exclude[i] if exclude else [])][:k]
        scores[i, : len(order)], ids[i, : len(order)] = own[order], order
    return scores, ids
