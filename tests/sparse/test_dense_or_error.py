"""Random losses, maps over leaves and optax wrappers: the dense answer, or an error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_aclnn as ja

from .training import densified, is_row_grad, on_floats

ROWS, WIDTH, PADDING = 6, 2, 3
TABLE = np.ones((ROWS, WIDTH), "float32")


def loss(table, ids, weights, cotangents):
    options = {"padding_idx": PADDING, "out_of_range": "ignore"}
    reads = [
        ja.embedding(table, ids[0, :, 0], **options),
        ja.embedding_bag(table, ids[1], mode="sum", per_sample_weights=weights, **options),
        ja.embedding_bag(table, ids[2], mode="mean", **options),
    ]
    return (jnp.stack(reads) * cotangents).sum()


def draw(rng):
    """Arguments of `loss`, and its gradient. All sums are exact, so that terms can cancel."""
    ids = rng.integers(-1, ROWS + 1, (3, 3, 2), "int32")
    ids[rng.random(3) < 0.3] = -1
    weights = rng.choice([-1, 0, 0.5, 1, 2], (3, 2)).astype("float32")
    cotangents = rng.choice([-4, -1, 1, 4], (3, 3, WIDTH)).astype("float32")
    if rng.random() < 0.4:
        cotangents[tuple(rng.integers(cotangents.shape))] = rng.choice([np.nan, np.inf])
    counted = (ids >= 0) & (ids < ROWS) & (ids != PADDING)
    counted[0, :, 1] = False
    gradient = np.zeros_like(TABLE)
    for read, bag, slot in np.argwhere(counted):
        scale = [1, weights[bag, slot], 1 / counted[read, bag].sum()][read]
        with np.errstate(invalid="ignore"):
            gradient[ids[read, bag, slot]] += scale * cotangents[read, bag]
    return (ids, weights, cotangents), gradient


def through(transformation):
    return lambda g: transformation.update(g, transformation.init(TABLE), TABLE)[0]


FUNCTIONS = {
    "square": jnp.square,
    "sign": jnp.sign,
    "clip": lambda x: jnp.clip(x, -2, 3),
    "unscale": lambda x: x / 1024,
    "nan_to_num": lambda x: jnp.nan_to_num(x, posinf=9, neginf=-9),
    "threshold": lambda x: jnp.where(abs(x) > 2, x, 0),
}
# Those that must give a value, and then those that may refuse.
SAFE = {
    **{f"floats {name}": functools.partial(on_floats, f) for name, f in FUNCTIONS.items()},
    "twice": lambda g: g + g,
    "negated": lambda g: -g,
    "zero_nans": through(optax.zero_nans()),
    "apply_if_finite": through(optax.apply_if_finite(ja.optim.sgd(0.5), 3)),
    "lazy clip": through(ja.optim.lazy(optax.clip(1.5))),
}
OTHERS = {
    **{f"all {name}": functools.partial(jax.tree.map, f) for name, f in FUNCTIONS.items()},
    "clip": through(optax.clip(1.5)),
    "clip_by_global_norm": through(optax.clip_by_global_norm(1.0)),
    "scale_by_adam": through(optax.scale_by_adam()),
    "ema": through(optax.ema(0.5)),
    "MultiSteps": through(optax.MultiSteps(ja.optim.sgd(0.5), 1)),
    "masked": through(optax.masked(optax.zero_nans(), True)),
}


def measured(g):
    (x,) = (x for x in jax.tree.leaves(g) if jnp.issubdtype(x.dtype, jnp.floating))
    return densified(g), x.sum(), jnp.linalg.norm(x), abs(x).max(), jnp.isfinite(x).all()


def check(seed):
    rng, uses = np.random.default_rng(seed), SAFE | OTHERS
    names = rng.choice(list(SAFE if seed % 3 else uses), rng.integers(1, 4)).tolist()

    def use(g):
        return measured(functools.reduce(lambda g, name: uses[name](g), names, g))

    @jax.jit
    def sparse(*args):
        gradient = ja.sparse.grad(loss)(TABLE, *args)
        assert is_row_grad(gradient)
        return use(gradient)

    dense = jax.jit(use)
    for args, gradient in (draw(rng) for _ in range(20)):
        try:
            actual = sparse(*args)
        except (TypeError, ValueError) as error:
            assert "RowGrad" in str(error) and set(names) & set(OTHERS), names
            return
        for got, wanted in zip(actual, dense(gradient), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, err_msg=str(names))


@pytest.mark.parametrize("seed", range(6))
def test_each_outcome_is_dense_or_an_error(backend, seed):
    check(seed)


def test_more_seeds(backend):
    for seed in range(6, 24):
        check(seed)
