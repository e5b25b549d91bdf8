"""Each array argument of each op, as a masked array, a reference, an nnx parameter or a tensor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from helpers import W, assert_close, assert_equal, f32, i32, refused

from .examples import each_example


def with_each_replaced(call, convert):
    for i, array in enumerate(call.arrays):
        yield [*call.arrays[:i], convert(array), *call.arrays[i + 1 :]]


def last_masked(array):
    return np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) == array.size - 1)


@each_example
def test_masked_entries_are_refused(rng, draw):
    call = draw(rng)
    for convert in [last_masked, lambda array: [last_masked(array)]]:
        for operands in with_each_replaced(call, convert):
            with refused(call.op, "masked", "filled", error=ValueError):
                call.library(*operands)


def test_masked_entries_are_refused_in_a_factor_or_a_size():
    with refused("index_add", "alpha", "masked"):
        ja.index_add(W, 0, [0], W[:1], alpha=last_masked(f32(2)))
    with refused("lerp", "weight", "masked"):
        ja.lerp(W, W, [0.5, np.ma.masked])
    with refused("split", "split_size"):
        ja.split(W, last_masked(i32([1, 2])))


@each_example
def test_a_masked_array_with_nothing_masked_is_an_array(rng, draw):
    call = draw(rng)
    for operands in with_each_replaced(call, lambda array: np.ma.array(array, mask=False)):
        assert_close(call.library(*operands), call.expected())


@each_example
def test_a_reference_is_read(rng, draw):
    call = draw(rng)
    references = [jax.new_ref(jnp.array(array)) for array in call.arrays]
    assert_close(call.library(*references), call.expected())
    assert_close(jax.jit(lambda: call.library(*references))(), call.expected())
    assert_close(jax.jit(call.library)(*references), call.expected())
    assert_equal([reference[...] for reference in references], call.arrays)


@each_example
def test_a_parameter_of_nnx_is_read(rng, draw):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    call = draw(rng)
    assert_close(call.library(*(nnx.Param(jnp.array(x)) for x in call.arrays)), call.expected())


def test_a_parameter_of_nnx_as_a_weight():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    for weight in map(nnx.Param, [jnp.full(2, 0.5), jnp.float32(0.5), jnp.array(0.5)]):
        for lerp in (ja.lerp, jax.jit(ja.lerp), ja.lerp_inplace):
            assert lerp(W[0], W[2], weight).tolist() == [3, 4]


def test_numpy_float64_as_a_factor_gives_no_warning():
    assert ja.index_add(W, 0, [0], W[:1], alpha=np.float64(2))[0].tolist() == [3, 6]


def test_a_reference_as_a_factor():
    alpha = jax.new_ref(jnp.float32(2))
    sums = jax.jit(lambda: ja.index_add(W, 0, [0], W[:1], alpha=alpha))()
    assert sums.tolist() == [[3, 6], [3, 4], [5, 6]]


@pytest.mark.torch
@each_example
def test_a_tensor_is_read_or_its_error_names_the_remedy(rng, draw):
    torch = pytest.importorskip("torch")
    call = draw(rng)
    for operands in with_each_replaced(call, torch.tensor):
        assert_close(call.library(*operands), call.expected())
    for convert in [
        lambda array: torch.tensor(array).bfloat16(),
        lambda array: torch.tensor(array).float().requires_grad_(),
    ]:
        for operands in with_each_replaced(call, convert):
            with refused(call.op, "jnp.from_dlpack", error=TypeError):
                call.library(*operands)


@pytest.mark.torch
def test_a_tensor_as_a_factor():
    torch = pytest.importorskip("torch")
    sums = ja.index_add(W, 0, [0], W[:1], alpha=torch.tensor(2.0))
    assert sums.tolist() == [[3, 6], [3, 4], [5, 6]]
    with refused("index_add", "alpha", "jnp.from_dlpack", error=TypeError):
        ja.index_add(W, 0, [0], W[:1], alpha=torch.tensor(2.0).bfloat16())
