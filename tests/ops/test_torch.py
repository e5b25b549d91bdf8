"""The library, and the NumPy reference that the other tests trust, against PyTorch."""

import types

import jax
import numpy as np
import pytest

import reference
from helpers import (
    BFLOAT16,
    Call,
    assert_close,
    each_dtype,
    fix_others,
    i32,
    random_ids,
    random_values,
)

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
functional = torch.nn.functional


def torch_segment_reduce(data, ids, count, reduce="sum"):
    index = ids.long().reshape(-1, *[1] * (data.ndim - 1)).expand_as(data)
    # PyTorch counts the old value in a tie even when it is left out, so none may equal it.
    start = data.new_full((count, *data.shape[1:]), torch.nan)
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return start.scatter_reduce(0, index, data, reduce, include_self=False).nan_to_num(0)


def torch_segment_softmax(logits, ids, count):
    result = torch.zeros_like(logits)
    for segment in range(count):
        result[ids == segment] = logits[ids == segment].softmax(0)
    return result


def torch_aggregate(x, senders, receivers, count, weights, reduce):
    return torch_segment_reduce(x[senders] * weights[..., None], receivers, count, reduce)


TORCH_OPS = types.SimpleNamespace(
    embedding=lambda weight, ids, **options: functional.embedding(ids, weight, **options),
    gather=torch.gather,
    scatter_add=torch.scatter_add,
    index_add=torch.index_add,
    index_select=torch.index_select,
    index_copy=lambda x, dim, index, source: x.index_copy(dim, index.long(), source),
    scatter=torch.scatter,
    scatter_reduce=torch.scatter_reduce,
    segment_reduce=torch_segment_reduce,
    segment_softmax=torch_segment_softmax,
    aggregate=torch_aggregate,
    lerp=torch.lerp,
    lerp_inplace=lambda start, end, weight: start.clone().lerp_(end, weight),
    split=torch.split,
    embedding_bag=lambda weight, ids, *offsets, **options: functional.embedding_bag(
        ids, weight, *offsets, **options
    ),
)


def to_torch(array):
    if array.dtype == BFLOAT16:
        return torch.tensor(array.astype(np.float32)).bfloat16()
    return torch.tensor(array)


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().float().numpy().astype(BFLOAT16)
    return tensor.detach().resolve_conj().numpy()


def torch_value(call):
    return jax.tree.map(to_numpy, call.run(TORCH_OPS, *map(to_torch, call.arrays)))


def torch_gradients(call, cotangent):
    """In JAX's convention, which for complex numbers is the conjugate of PyTorch's."""
    tensors = [to_torch(array) for array in call.arrays]
    inputs = [tensors[i].requires_grad_() for i in call.differentiable]
    outputs = jax.tree.leaves(call.run(TORCH_OPS, *tensors))
    weights = [to_torch(leaf).conj() for leaf in jax.tree.leaves(cotangent)]
    return [to_numpy(grad.conj()) for grad in torch.autograd.grad(outputs, inputs, weights)]


def calls_of(dtype):
    """Calls on which PyTorch is a reference: it has no backward pass for a cropped `src`, and it
    counts ids after the last offset."""
    rng = np.random.default_rng(0)

    def values(*shape):
        return random_values(rng, shape, dtype)

    def ids(size, *shape):
        return random_ids(rng, shape, size)

    calls = {
        "embedding": Call("embedding", values(7, 19), ids(7, 3, 5)),
        "embedding padded": Call("embedding", values(4, 19), ids(4, 15), padding_idx=-2),
        "gather": Call("gather", values(3, 4, 5), 1, ids(4, 3, 9, 5)),
        "gather cropped": Call("gather", values(3, 4, 5), -1, ids(5, 2, 3, 9)),
        "scatter_add": Call("scatter_add", values(3, 4, 5), 1, ids(4, 2, 9, 4), values(2, 9, 4)),
        "index_add": Call("index_add", values(3, 4, 5), 1, ids(4, 9), values(3, 9, 5), alpha=2),
        "split": Call("split", values(3, 7), 3, -1),
        "split listed": Call("split", values(7, 3), [2, 0, 5]),
        "index_select": Call("index_select", values(3, 4, 5), -2, ids(4, 9)),
        # PyTorch leaves repeated writes undefined, and gives each of them a gradient.
        "index_copy": Call("index_copy", values(3, 4, 5), 1, i32([3, 0]), values(3, 2, 5)),
        "scatter": Call("scatter", values(3, 4), 1, i32([[3, 0], [1, 3]]), values(2, 2)),
    }
    if np.dtype(dtype).kind in "iu":
        return calls
    calls["lerp"] = Call("lerp", values(3, 1), values(19), values(3, 19))
    calls["lerp_inplace"] = Call("lerp_inplace", values(3, 19), values(19), 0.7)
    if np.dtype(dtype).kind == "c":
        # PyTorch has no complex backward pass for embedding.
        return {name: call for name, call in calls.items() if call.op != "embedding"}
    flat = values(7, 19), ids(7, 17), i32([0, 0, 3, 3, 9, 17])
    for mode in ("sum", "mean", "max"):
        calls[f"bag {mode}"] = Call("embedding_bag", *flat, mode=mode, padding_idx=-1)
        calls[f"bag {mode} 2-D"] = Call("embedding_bag", values(7, 19), ids(7, 4, 5), mode=mode)
    calls["bag last offset"] = Call("embedding_bag", *flat, include_last_offset=True)
    calls["bag weighted"] = Call(
        "embedding_bag", *flat, mode="sum", per_sample_weights=values(17), padding_idx=2
    )
    tied = values(7, 19).round()
    calls["bag max tied"] = Call("embedding_bag", tied, ids(7, 4, 5), mode="max")
    return calls


def each_call(*dtypes):
    cases = {f"{name}-{d}": call for d in dtypes for name, call in calls_of(d).items()}
    return pytest.mark.parametrize("call", cases.values(), ids=list(cases))


def cotangent_for(rng, call):
    return jax.tree.map(lambda leaf: random_values(rng, leaf.shape, leaf.dtype), call.expected())


@each_call("float32", "complex64")
def test_values_and_gradients(backend, rng, call):
    assert_close(jax.jit(call.library)(*call.arrays), torch_value(call))
    cotangent = cotangent_for(rng, call)
    call.check_vjp(backend, cotangent, torch_gradients(call, cotangent), exact_if=None)


@each_call("float32", "float64", "complex64", "int8", "int64")
def test_reference_values(call):
    assert_close(call.expected(), torch_value(call))


def reductions_of(reduce, dtype):
    """Every op that takes `reduce`, on so few distinct values that there are ties and zeros."""
    rng = np.random.default_rng(0)

    def values(*shape):
        return rng.integers(-2, 3, shape).astype(dtype)

    x, index, src = values(3, 7), random_ids(rng, (2, 9), 6), values(2, 9)
    calls = [
        Call("scatter_reduce", x, 1, index, src, reduce=reduce),
        # An old value that is left out must not tie, or PyTorch gives it a share.
        Call("scatter_reduce", x + 9, 1, index, src, reduce=reduce, include_self=False),
    ]
    if reduce == "prod" or np.dtype(dtype).kind == "i":
        return calls
    edges = random_ids(rng, 30, 5), random_ids(rng, 30, 3)
    return [
        *calls,
        Call("segment_reduce", values(30, 3), edges[1], 4, reduce=reduce),
        Call("aggregate", values(5, 2, 3), *edges, 4, weights=values(30, 2), reduce=reduce),
    ]


def check_in_one_program(rng, calls):
    cotangents = [cotangent_for(rng, call) for call in calls]

    def run(call, arrays, cotangent):
        function, primals = fix_others(call.library, arrays, call.differentiable)
        value, pull_back = jax.vjp(function, *primals)
        return value, list(pull_back(cotangent))

    results = jax.jit(lambda *args: list(map(run, calls, *args)))(
        [call.arrays for call in calls], cotangents
    )
    for call, cotangent, result in zip(calls, cotangents, results, strict=True):
        assert_close(result, (torch_value(call), torch_gradients(call, cotangent)))
        assert_close(call.expected(), torch_value(call))


each_reduction = pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin", "prod"])


@each_reduction
def test_reductions_and_their_gradients(backend, rng, reduce):
    check_in_one_program(rng, reductions_of(reduce, "float32"))


@each_reduction
def test_reference_reductions_of_integers(reduce):
    for call in reductions_of(reduce, "int32"):
        assert_close(call.expected(), torch_value(call))


def test_softmax_and_scalar_sources(backend, rng):
    x, index = random_values(rng, (9, 3)), random_ids(rng, 9, 4)
    scalar = Call("scatter", x, 0, index.reshape(3, 3), 2.5)
    check_in_one_program(rng, [Call("segment_softmax", 5 * x, index, 5), scalar])


@each_dtype([np.float16, BFLOAT16])
@pytest.mark.parametrize("weight", [0.3, 0.999])
def test_reference_lerp_of_half_types(rng, dtype, weight):
    call = Call("lerp", random_values(rng, 67, dtype), random_values(rng, 67, dtype), weight)
    assert_close(call.expected(), torch_value(call))


def test_reference_scatter_add_with_a_cropped_src(rng):
    x, src = random_values(rng, (3, 4)), random_values(rng, (4, 9))
    call = Call("scatter_add", x, 1, random_ids(rng, (2, 7), 4), src)
    assert_close(call.expected(), torch_value(call))


@pytest.mark.parametrize(
    "name",
    [name for name, call in calls_of("float64").items() if hasattr(reference, f"{call.op}_grad")],
)
def test_reference_gradients(rng, name):
    call = calls_of("float64")[name]
    cotangent = cotangent_for(rng, call)
    grads = [getattr(reference, f"{call.op}_grad")(cotangent, *call.args, **call.options)]
    if "per_sample_weights" in call.options:
        padding_idx = call.options["padding_idx"]
        grads.append(
            reference.per_sample_weights_grad(cotangent, *call.args, padding_idx=padding_idx)
        )
    assert_close(grads, torch_gradients(call, cotangent))
