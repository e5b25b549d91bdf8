"""Twenty steps beside PyTorch's sparse optimizers, with the defaults of both."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import random_ids, random_offsets, random_values

from .reference_optimizers import train_on_squared_error
from .training import assert_tracks, optimizer, regression, squared_error, train

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
functional = torch.nn.functional

TORCH_NAMES = {"sgd": "SGD", "adagrad": "Adagrad", "lazy_adam": "SparseAdam"}

each_optimizer = pytest.mark.parametrize("name", TORCH_NAMES)


def train_torch(name, loss, table, batches):
    weight = torch.tensor(table, requires_grad=True)
    opt = getattr(torch.optim, TORCH_NAMES[name])([weight], lr=0.1)
    with torch.sparse.check_sparse_tensor_invariants():
        for batch in batches:
            opt.zero_grad()
            loss(weight, *map(torch.tensor, batch)).backward()
            opt.step()
    return weight.detach().numpy()


@each_optimizer
def test_lookups(rng, name):
    def torch_loss(weight, ids, targets):
        return ((functional.embedding(ids, weight, sparse=True) - targets) ** 2).sum() / 2

    table, batches = regression(rng, 20)
    expected = train_torch(name, torch_loss, table, batches)
    assert_tracks(train(optimizer(name), squared_error, table, batches)[0], expected)
    assert_tracks(train_on_squared_error(name, table, batches).param, expected)


@pytest.mark.parametrize(("name", "mode"), [("adagrad", "sum"), ("lazy_adam", "mean")])
def test_padded_bags(rng, name, mode):
    def options(weights):
        return {
            "mode": mode,
            "padding_idx": 3,
            "per_sample_weights": weights if mode == "sum" else None,
        }

    def loss(table, ids, offsets, weights):
        return jnp.sin(ja.embedding_bag(table, ids, offsets, **options(weights))).sum()

    def torch_loss(weight, ids, offsets, weights):
        pooled = functional.embedding_bag(ids, weight, offsets, sparse=True, **options(weights))
        return pooled.sin().sum()

    table = random_values(rng, (30, 5))
    batches = [
        (
            random_ids(rng, 12, 30, np.int64),
            random_offsets(rng, 4, 12, np.int64),
            random_values(rng, 12),
        )
        for _ in range(20)
    ]
    expected = train_torch(name, torch_loss, table, batches)
    assert_tracks(train(optimizer(name), loss, table, batches)[0], expected)
