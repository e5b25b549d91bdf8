"""The bytes that each device sends in one training step, beside plain JAX's.

They are counted from the collectives of the compiled programs, which are never run, so the tables
take no memory. Every collective is taken to use the ring algorithm.
"""

import argparse
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P
from jax.sharding import AxisType

import jax_aclnn as ja

RATE, EPS = 0.05, 1e-8
LAYOUTS = {"replicated": P(), "by rows": P("x"), "by columns": P(None, "x")}

# For n devices, the share of a collective's result that each one sends.
SENT: dict[str, Callable[[int], float]] = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "collective-permute": lambda n: 1,
}


def bytes_sent(program: str, devices: int) -> int:
    """For the text of a compiled program on a mesh of one axis, with no collective in a loop."""
    return round(
        sum(
            SENT[kind](devices) * int(bits or 8) / 8 * math.prod(map(int, re.findall(r"\d+", dims)))
            for results, kind in re.findall(rf"= (.*?) ({'|'.join(SENT)})\(", program)
            for bits, dims in re.findall(r"[a-z](\d*)\[([\d,]*)\]", results)
        )
    )


def _loss(outputs: Array, targets: Array) -> Array:
    return jnp.sum((outputs - targets) ** 2)


def _sparse_step(table: Array, squares: Array, ids: Array, targets: Array) -> Any:
    lookup = ja.embedding if ids.ndim == 1 else ja.embedding_bag
    optimizer = ja.optim.adagrad(RATE, eps=EPS)
    state = optimizer.init(table)._replace(sum_of_squares=squares)
    loss, grads = ja.sparse.value_and_grad(lambda w: _loss(lookup(w, ids), targets))(table)
    updates, state = optimizer.update(grads, state)
    return ja.optim.apply_updates(table, updates), state.sum_of_squares, loss


def _plain_step(table: Array, squares: Array, ids: Array, targets: Array) -> Any:
    def loss(table: Array) -> Array:
        explicit = jax.typeof(ids).sharding.mesh.explicit_axes
        rows = table.at[ids].get(out_sharding=P("x") if explicit else None)
        return _loss(rows if ids.ndim == 1 else rows.mean(1), targets)

    value, grads = jax.value_and_grad(loss)(table)
    squares += grads**2
    return table - RATE * grads / (jnp.sqrt(squares) + EPS), squares, value


def measure(step: Any, kind: AxisType, layout: P, bag: int, args: argparse.Namespace) -> int:
    mesh = jax.make_mesh((args.devices,), ("x",), (kind,))

    def typed(shape: tuple[int, ...], dtype: Any, spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    table = typed((args.rows, args.width), np.float32, layout)
    ids = typed((args.batch, bag) if bag else (args.batch,), np.int32, P("x"))
    targets = typed((args.batch, args.width), np.float32, P("x"))
    with jax.set_mesh(mesh):
        in_place = jax.jit(step, donate_argnums=(0, 1), out_shardings=(layout, layout, P()))
        program = in_place.lower(table, table, ids, targets).compile().as_text()
    return bytes_sent(program, args.devices)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exchange", description=__doc__)
    sizes = {"devices": 4, "rows": 2**20, "width": 64, "batch": 4096, "bag": 32}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
        parser.error("every size must be at least 1")
    if any(size % args.devices for size in (args.rows, args.width, args.batch)):
        parser.error("--rows, --width and --batch must be multiples of --devices")
    return args


def main() -> None:
    args = parse_arguments()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.devices)
    print(
        f"MiB that each of {args.devices} devices sends in an Adagrad step on a float32 table of "
        f"{args.rows:,} x {args.width}, for a sharded batch of {args.batch:,}. "
        f"JAX {jax.__version__}.\n"
    )
    print("| Lookup | Table | Explicit: JAX | Explicit: ours | Automatic: JAX | Automatic: ours |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for lookup, bag in [("single ids", 0), (f"bags of {args.bag}", args.bag)]:
        for name, layout in LAYOUTS.items():
            cells = [
                f"{measure(step, kind, layout, bag, args) / 2**20:.2f}"
                for kind in (AxisType.Explicit, AxisType.Auto)
                for step in (_plain_step, _sparse_step)
            ]
            print(f"| {lookup} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
