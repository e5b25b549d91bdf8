"""Twenty steps of `rowwise_adagrad` beside FBGEMM's exact row-wise Adagrad."""

import jax.numpy as jnp
import pytest

import jax_aclnn as ja
from helpers import random_ids, random_offsets, random_values

from .training import assert_tracks, train

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
tbe = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")

ROWS, WIDTH, BAGS, IDS = 30, 8, 4, 12


def train_fbgemm(table, batches, mode, eps):
    module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        pooling_mode=tbe.PoolingMode[mode.upper()],
        learning_rate=0.1,
        eps=eps,
    )
    (weight,) = module.split_embedding_weights()
    weight.copy_(torch.tensor(table))
    for ids, offsets, weights in batches:
        weights = None if weights is None else torch.tensor(weights)
        pooled = module(
            torch.tensor(ids), torch.tensor([*offsets, IDS], dtype=torch.int32), weights
        )
        pooled.sin().sum().backward()  # The backward pass applies the update.
    ((sum_of_squares,),) = module.split_optimizer_states()
    return weight.numpy(), sum_of_squares.numpy()


# The large eps shows that both add it outside the root.
@pytest.mark.parametrize(
    ("mode", "weighted", "eps"), [("sum", False, 1e-8), ("sum", True, 0.5), ("mean", False, 1e-8)]
)
def test_the_table_and_the_state_follow_fbgemm(backend, rng, mode, weighted, eps):
    def loss(table, ids, offsets, weights):
        pooled = ja.embedding_bag(table, ids, offsets, mode=mode, per_sample_weights=weights)
        return jnp.sin(pooled).sum()

    table = random_values(rng, (ROWS, WIDTH))
    batches = [
        (
            random_ids(rng, IDS, ROWS),
            random_offsets(rng, BAGS, IDS),
            random_values(rng, IDS) if weighted else None,
        )
        for _ in range(20)
    ]
    trained, state = train(ja.optim.rowwise_adagrad(0.1, eps=eps), loss, table, batches)
    assert_tracks((trained, state.sum_of_squares.ravel()), train_fbgemm(table, batches, mode, eps))
