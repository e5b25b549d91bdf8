"""An error at run time names the `jax.named_scope` that it comes from."""

import jax
import pytest

import jax_aclnn as ja
from helpers import RUN_TIME_ERRORS, Promise, W, i32, refused

from .examples import each_indexed_op, indexed


def in_the_second_layer(op):
    return refused(op, r"index 7 .*\(in [^ ]*model\)*/layer_1\b", error=RUN_TIME_ERRORS)


def layers_of(call):
    """Three equal calls, whose traces JAX shares."""

    @jax.named_scope("model")
    def model(table, lists):
        total = 0.0
        for i, ids in enumerate(lists):
            with jax.named_scope(f"layer_{i}"):
                total += call.library(table, ids, *call.arrays[2:]).sum()
        return total

    return model


LISTS = [i32([0, 1]), i32([0, 7]), i32([2, 1])]


@pytest.mark.needs(Promise.RAISES)
@each_indexed_op
def test_an_error_names_its_scope(backend, rng, op):
    call = indexed(op, rng, LISTS[0])
    with in_the_second_layer(op):
        jax.jit(layers_of(call))(call.arrays[0], LISTS).block_until_ready()


@pytest.mark.needs(Promise.RAISES)
@pytest.mark.parametrize("grad", [jax.grad, ja.sparse.grad], ids=["dense", "sparse"])
@pytest.mark.parametrize("op", ["embedding", "embedding_bag"])
def test_an_error_in_a_gradient_names_its_scope(backend, rng, op, grad):
    call = indexed(op, rng, LISTS[0])
    with in_the_second_layer(op):
        jax.block_until_ready(jax.jit(grad(layers_of(call)))(call.arrays[0], LISTS))


@pytest.mark.needs(Promise.RAISES)
def test_an_error_in_a_shared_jit_names_no_wrong_caller(backend):
    lookup = jax.jit(jax.named_scope("items")(lambda ids: ja.embedding(W, ids)))

    def model(lists):
        return [jax.named_scope(f"layer_{i}")(lookup)(ids) for i, ids in enumerate(lists)]

    with refused("embedding", r"\(in (layer_1/.*)?items\)", error=RUN_TIME_ERRORS):
        jax.block_until_ready(jax.jit(model)(LISTS))


@pytest.mark.needs(Promise.RAISES)
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.jit], ids=["f", "grad", "jit"])
def test_an_error_outside_any_scope_names_none(backend, transform):
    with pytest.raises(RUN_TIME_ERRORS, match="index 7") as caught:
        jax.jit(transform(lambda w: ja.embedding(w, LISTS[1]).sum()))(W).block_until_ready()
    assert "(in " not in str(caught.value)
