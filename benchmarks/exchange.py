"""The bytes that each device sends in one training step, beside plain JAX's.

They are counted from the collectives of the compiled programs, which are never run, so the tables
take no memory. Every collective is taken to use the ring algorithm.
"""

import argparse
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, P
from jax.sharding import AxisType

import jax_aclnn as ja

RATE, EPS = 0.05, 1e-8
BATCH = P(("x", "y"))
# For each: how many of n devices divide the rows, and the table's spec.
LAYOUTS: dict[str, tuple[Callable[[int], int], P]] = {
    "Replicated": (lambda n: n, P()),
    "By rows": (lambda n: n, P("x")),
    "By columns": (lambda n: 1, P(None, "y")),
    "By both": (lambda n: max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0), P("x", "y")),
}

# For a group of n devices, the share of a collective's result that each one sends.
SENT: dict[str, Callable[[int], float]] = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: (n - 1) / n,
    "all-to-all": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "collective-permute": lambda n: 1,
}


class Sizes(NamedTuple):
    rows: int = 2**20
    width: int = 64
    batch: int = 1024  # For each device.
    bag: int = 32


def _group_size(options: str) -> int:
    """XLA writes groups as `{{0,1},{2,3}}`, as `[groups,size]<=...`, or as axes of a mesh."""
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", options):
        return listed[1].count(",") + 1
    if shaped := re.search(r"replica_groups=\[\d+,(\d+)\]", options):
        return int(shaped[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{('.*?)\}", options):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    if "source_target_pairs" in options:
        return 2
    raise ValueError(f"cannot read the groups of a collective: {options}")


def bytes_sent(program: str) -> int:
    """For the text of a compiled program, with no collective in a loop."""
    return round(
        sum(
            SENT[kind](_group_size(options)) * int(bits or 8) / 8 * math.prod(map(int, sizes))
            for results, kind, options in re.findall(rf"= (.*?) ({'|'.join(SENT)})\((.*)", program)
            for bits, dims in re.findall(r"[a-z](\d*)\[([\d,]*)\]", results)
            for sizes in [re.findall(r"\d+", dims)]
        )
    )


def _loss(outputs: Array, targets: Array) -> Array:
    return jnp.sum((outputs - targets) ** 2)


def _bag(table: Array, ids: Array) -> Array:
    return (ja.embedding if ids.ndim == 1 else ja.embedding_bag)(table, ids)


def sparse_step(lookup: Any = _bag, *, passes_params: bool = False) -> Any:
    def step(table: Array, squares: Array, ids: Array, targets: Array) -> Any:
        optimizer = ja.optim.adagrad(RATE, eps=EPS)
        state = optimizer.init(table)._replace(sum_of_squares=squares)
        loss, grads = ja.sparse.value_and_grad(lambda w: _loss(lookup(w, ids), targets))(table)
        updates, state = optimizer.update(grads, state, table if passes_params else None)
        return ja.optim.apply_updates(table, updates), state.sum_of_squares, loss

    return step


def plain_step(table: Array, squares: Array, ids: Array, targets: Array) -> Any:
    def loss(table: Array) -> Array:
        explicit = jax.typeof(ids).sharding.mesh.explicit_axes
        rows = table.at[ids].get(out_sharding=BATCH if explicit else None)
        return _loss(rows if ids.ndim == 1 else rows.mean(1), targets)

    value, grads = jax.value_and_grad(loss)(table)
    squares += grads**2
    return table - RATE * grads / (jnp.sqrt(squares) + EPS), squares, value


def measure(
    step: Any, devices: int, layout: str, sizes: Sizes, kind: AxisType = AxisType.Explicit
) -> int:
    """A `bag` of 0 stands for single ids."""
    dividing_rows, spec = LAYOUTS[layout]
    shape, batch = (
        (dividing_rows(devices), devices // dividing_rows(devices)),
        sizes.batch * devices,
    )
    mesh = jax.make_mesh(shape, ("x", "y"), (kind, kind), devices=jax.devices()[:devices])

    def typed(shape: tuple[int, ...], dtype: Any, spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    table = typed((sizes.rows, sizes.width), "float32", spec)
    ids = typed((batch, sizes.bag) if sizes.bag else (batch,), "int32", BATCH)
    targets = typed((batch, sizes.width), "float32", BATCH)
    with jax.set_mesh(mesh):
        in_place = jax.jit(step, donate_argnums=(0, 1), out_shardings=(spec, spec, P()))
        return bytes_sent(in_place.lower(table, table, ids, targets).compile().as_text())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exchange", description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--automatic", action="store_true", help="use automatic mesh axes")
    for name, default in Sizes._field_defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if min(*args.devices, *(getattr(args, name) for name in Sizes._fields)) < 1:
        parser.error("every size must be at least 1")
    if any(size % devices for size in (args.rows, args.width) for devices in args.devices):
        parser.error("--rows and --width must be multiples of --devices")
    return args


def main() -> None:
    args = parse_arguments()
    sizes = Sizes(*(getattr(args, name) for name in Sizes._fields))
    kind = AxisType.Auto if args.automatic else AxisType.Explicit
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(args.devices))
    print(
        f"MiB that each device sends in an Adagrad step on a float32 table of {sizes.rows:,} x "
        f"{sizes.width}, with {sizes.batch:,} examples for each device. Plain JAX's are in "
        f"brackets. JAX {jax.__version__}.\n"
    )
    print(f"| Lookup | Devices | {' | '.join(LAYOUTS)} |\n| --- |{' ---: |' * (len(LAYOUTS) + 1)}")
    for lookup, own in [("Single ids", sizes._replace(bag=0)), (f"Bags of {sizes.bag}", sizes)]:
        for devices in args.devices:
            cells = [
                "{:.2f} ({:.2f})".format(
                    *(
                        measure(s, devices, name, own, kind) / 2**20
                        for s in (sparse_step(), plain_step)
                    )
                )
                for name in LAYOUTS
            ]
            print(f"| {lookup} | {devices} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
