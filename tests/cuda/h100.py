"""What XLA's GPU compiler makes of our programs. They are compiled for H100s, and never run.

This needs JAX's CUDA plugin and no GPU. Pytest collects it only by name, as `.ci/run h100` does.
"""

import functools
import re

import jax
import numpy as np
import pytest
from jax import P
from jax.experimental import topologies

import jax_aclnn as ja
from cuda.slices import CASES

# XLA's GpuTargetConfigProto, with the published figures of an H100 SXM.
GPU = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "l2_cache_size": 50 << 20,
    "device_memory_size": 80 << 30,
    "memory_bandwidth": 3350 * 10**9,
    "cuda_compute_capability": "{major: 9}",
}
FIELDS = " ".join(f"{name}: {value}" for name, value in GPU.items())
TARGET = f"platform_name: 'CUDA' gpu_device_info {{{FIELDS}}}"

ROWS, WIDTH, BATCH = 2**22, 64, 256
TABLES = ja.TableSet(
    {"item": ja.Table(ROWS, WIDTH)},
    {"item": ja.Feature("item"), "seen": ja.Feature("item", "mean")},
)
(KEY,) = jax.eval_shape(TABLES.init, jax.random.key(0))


@functools.cache
def mesh_of(count):
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=TARGET, topology=f"1x1x{count}"
    )
    return jax.sharding.Mesh(np.array(topology.devices), "x", (jax.sharding.AxisType.Explicit,))


def placed(tree, count):
    """Each array is divided by its first axis."""

    def like(x):
        if count == 1:
            sharding = jax.sharding.SingleDeviceSharding(mesh_of(1).devices[0])
        else:
            sharding = jax.NamedSharding(mesh_of(count), P("x") if x.ndim else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(like, tree)


def two_lookups(params, ids):
    return ja.embedding(params[KEY], ids) * ja.embedding(params[KEY], ids[:, :1])


def bags(params, ids):
    return ja.embedding_bag(params[KEY], ids)


def features(params, ids):
    return TABLES.concat(params, {"item": ids[:, 0], "seen": ids}, ["item", "seen"])


STEPS = {
    "two lookups": (two_lookups, ja.optim.lazy_adam(0.1)),
    "bags": (bags, ja.optim.adagrad(0.1)),
    "a table set": (features, ja.optim.rowwise_adagrad(0.1)),
}


def compiled_step(name, chosen, count, donated):
    read, optimizer = STEPS[name]

    def step(params, state, ids):
        loss, grads = ja.sparse.value_and_grad(lambda x: (read(x, ids) ** 2).sum())(params)
        updates, state = optimizer.update(grads, state, params)
        return ja.optim.apply_updates(params, updates), state, loss

    params = jax.eval_shape(TABLES.init, jax.random.key(0))
    arrays = params, jax.eval_shape(optimizer.init, params), np.zeros((BATCH, 4), "int32")
    with ja.backend(chosen):
        lowered = jax.jit(step, donate_argnums=donated).lower(*placed(arrays, count))
    # The sort that XLA would choose asks a GPU for the size of its scratch space.
    return lowered.compile({"xla_gpu_enable_cub_radix_sort": False})


def copies_of_tables(program, count):
    """Whatever has as many rows as a shard of the table, or as the whole, is a table or a state."""
    return re.findall(rf"\[({ROWS}|{ROWS // count})\b\S* copy(?:-start)?\(", program.as_text())


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("chosen", ["cuda", "auto"])
@pytest.mark.parametrize("name", STEPS)
def test_a_donated_table_is_not_copied(name, chosen, count):
    """Without a GPU, `auto` leaves out its checks, which are callbacks."""
    program = compiled_step(name, chosen, count, donated=(0, 1))
    assert ("jax_aclnn_launch_cuda" in program.as_text()) == (chosen == "cuda")
    assert not copies_of_tables(program, count)
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes >= ROWS * WIDTH * 4 // count
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < 4096
    assert memory.temp_size_in_bytes < ROWS * 4 // count  # The size of a row-wise state.


@pytest.mark.filterwarnings("ignore:.*donat")
@pytest.mark.parametrize("count", [1, 4])
def test_a_table_that_is_not_donated_is_seen_to_be_copied(count):
    assert copies_of_tables(compiled_step("bags", "cuda", count, donated=()), count)


def fuses_a_slice(function, arguments):
    with ja.backend("cuda"):
        lowered = jax.jit(function).lower(*placed(arguments, 1))
    text = lowered.compile({"xla_gpu_enable_dynamic_slice_fusion": True}).as_text()
    fusions = re.findall(r"^%dynamic-slice-fusion.*?^}", text, re.M | re.S)
    return any("jax_aclnn_launch_cuda" in body and "slice(" in body for body in fusions)


@pytest.mark.parametrize("name", CASES)
def test_the_sliced_cases_are_fused(name):
    assert fuses_a_slice(*CASES[name][:2])


def test_a_slice_of_24_bytes_is_not():
    function, *_ = CASES["an overwritten operand"]
    tables, ids = np.zeros((2, 3, 2), "float32"), np.zeros(3, "int32")
    assert not fuses_a_slice(function, (tables, ids, tables[0]))
