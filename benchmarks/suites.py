"""The cases of each suite. A case builds its inputs only when it runs.

Values are float32 and ids uniform int32 unless a name says otherwise. A suite that measures
something new returns rows of a new "kind", and gives that kind a table in `report.py`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax

import jax_aclnn as ja

from . import (
    columns,
    gpu,
    gradients,
    graph,
    host,
    indexing,
    keys,
    measure,
    models,
    programs,
    research,
    retrieval,
    safety,
    tables,
    threads,
    training,
)
from . import operators as op
from .cases import (
    Builder,
    Case,
    M,
    contested,
    memory,
    small_call,
    tenfold_ids,
    tenfold_rows,
    timed,
    timed_passes,
    timed_step,
)
from .contenders import Workload
from .targets import Group

SQUARE = (2048, 2048)
CUBE = (64, 256, 256)
ODD = (1000, 1500)
BF16, F16 = "bfloat16", "float16"


@dataclasses.dataclass
class Suite:
    cases: Mapping[str, Case]
    turn_seconds: float = 0.02
    rounds: int = 5
    # If given, the suite runs once with these variables, and not once per allocator setting.
    environment: dict[str, str] | None = None
    on_each_core_count: bool = False  # In place of the allocator settings.
    on_gpu: bool = False


OPERATORS = {
    "embedding 1M x 64, 262,144 ids": timed(op.embedding, M, 64, 262_144),
    "embedding 1M x 16, 262,144 ids": timed(op.embedding, M, 16, 262_144),
    "embedding 50,257 x 768, 8,192 ids": timed(op.embedding, 50_257, 768, 8192),
    "embedding 1M x 64, vmap over 512 x 128 Zipf ids": timed(
        op.embedding, M, 64, (512, 128), spread="zipf", vmap=True
    ),
    "embedding grad 1M x 64, 65,536 ids": timed(op.embedding_grad, M, 64, 65_536),
    "embedding grad 50,257 x 768, 8,192 ids": timed(op.embedding_grad, 50_257, 768, 8192),
    "embedding grad 50,257 x 768, 8,192 Zipf ids, bfloat16": timed(
        op.embedding_grad, 50_257, 768, 8192, BF16, "zipf"
    ),
    "gather 2048 x 2048, last axis": timed(op.gather, SQUARE, 1),
    "gather 2048 x 2048, first axis": timed(op.gather, SQUARE, 0),
    "gather 64 x 256 x 256, middle axis": timed(op.gather, CUBE, 1),
    "scatter_add 2048 x 2048, last axis": timed(op.scatter_add, SQUARE, 1),
    "scatter_add 2048 x 2048, first axis": timed(op.scatter_add, SQUARE, 0),
    "scatter_add 64 x 256 x 256, middle axis": timed(op.scatter_add, CUBE, 1),
    "scatter_add 2048 x 2048, last axis, bfloat16": timed(op.scatter_add, SQUARE, 1, BF16),
    "lerp 4M elements": timed(op.lerp, (4 << 20,)),
    "lerp 16M elements": timed(op.lerp, (16 << 20,)),
    "lerp 16M elements, bfloat16": timed(op.lerp, (16 << 20,), BF16),
    "split 4096 x 2304 into 768 columns": timed(op.split, (4096, 2304), 768, 1),
}


def _row_sweep(name: str, build: Builder) -> dict[str, Case]:
    size = "100,003 x {}, 50,001 ids".format
    kinds: dict[str, dict[str, Any]] = {
        "bfloat16": {"dtype": BF16},
        "float16": {"dtype": F16},
        "int64 ids": {"id_dtype": "int64"},
        "Zipf": {"spread": "zipf"},
        "all equal": {"spread": "equal"},
    }
    return {
        **{f"{name} {size(w)}": timed(build, 100_003, w, 50_001) for w in (1, 3, 24, 100)},
        **{
            f"{name} {size(40)}, {k}": timed(build, 100_003, 40, 50_001, **v)
            for k, v in kinds.items()
        },
        f"{name} 2,000 x 48, 3,000 ids, in cache": timed(build, 2000, 48, 3000),
    }


def _element_sweep(name: str, build: Builder) -> dict[str, Case]:
    return {
        f"{name} 1000 x 1500, last axis": timed(build, ODD, 1),
        f"{name} 1000 x 1500, first axis": timed(build, ODD, 0),
        f"{name} 1000 x 1500, last axis, float16": timed(build, ODD, 1, F16),
        f"{name} 1000 x 1500, first axis, bfloat16": timed(build, ODD, 0, BF16),
        f"{name} 1000 x 1500, last axis, int64 ids": timed(build, ODD, 1, id_dtype="int64"),
        f"{name} 1000 x 1500, first axis, Zipf": timed(build, ODD, 0, spread="zipf"),
        f"{name} 1000 x 1500, last axis, all equal": timed(build, ODD, 1, spread="equal"),
        f"{name} 300,001 x 3, first axis": timed(build, (300_001, 3), 0),
        f"{name} 300,001 x 3, last axis": timed(build, (300_001, 3), 1),
        f"{name} 1-D, 1,000,003 elements": timed(build, (1_000_003,), 0),
        f"{name} 1-D, 1,000 elements, 1M ids": timed(build, (1000,), 0, count=M),
        f"{name} vmap over 50 of 200 x 100": timed(build, (50, 200, 100), 1, vmap=True),
        f"{name} 200 x 300, last axis, in cache": timed(build, (200, 300), 1),
    }


SWEEP = {
    **_row_sweep("embedding", op.embedding),
    "embedding vmap over 26 tables of 10,000 x 24": timed(
        op.embedding_per_table, 26, 10_000, 24, 2000
    ),
    **_row_sweep("embedding grad", op.embedding_grad),
    **_element_sweep("gather", op.gather),
    **_element_sweep("scatter_add", op.scatter_add),
    "lerp 3,000,017 elements, float16": timed(op.lerp, (3_000_017,), F16),
    "lerp 1000 x 1500, end a row": timed(op.lerp, ODD, end_shape=(1500,)),
    "lerp 500,000 x 3, end a row": timed(op.lerp, (500_000, 3), end_shape=(3,)),
    "lerp 1000 x 1500, array of weights": timed(op.lerp, ODD, weight=ODD),
    "lerp 1000 x 1500, column of weights, bfloat16": timed(op.lerp, ODD, BF16, weight=(1000, 1)),
    "lerp vmap over 1000 of 1500, a weight each": timed(op.lerp, ODD, weight=(1000, 1), vmap=True),
    "lerp 50,000 elements, in cache": timed(op.lerp, (50_000,)),
    "split 300,001 x 8 into 1 column": timed(op.split, (300_001, 8), 1, 1),
    "split 100,003 x 25 into 3 columns, bfloat16": timed(op.split, (100_003, 25), 3, 1, BF16),
    "split 1000 x 1500 into 300 rows": timed(op.split, ODD, 300, 0),
    "split vmap over 50 of 200 x 300": timed(op.split, (50, 200, 300), 100, 2, vmap=True),
    "split 128 x 384 into 128 columns, in cache": timed(op.split, (128, 384), 128, 1),
    "index_add 100,000 rows of 64 into 20,000": timed(op.index_add, 20_000, 64, 100_000),
    "index_add vmap over 50 of 1000 x 24": timed(op.index_add_per_example, 50, 1000, 24, 1500),
    "embedding_bag 100,003 x 50, 2,000 bags of 25": timed(op.embedding_bag, 100_003, 50, 2000, 25),
    "embedding_bag vmap over 2,000 bags of 25": timed(
        op.embedding_bag, 100_003, 24, 2000, 25, vmap=True
    ),
}

_SMALL_CALLS: dict[str, Callable[[], Workload]] = {
    "embedding": lambda: op.embedding(1000, 64, 32),
    "gather": lambda: op.gather((4, 64), 1, count=8),
    "scatter_add": lambda: op.scatter_add((4, 64), 1, count=8),
    "index_add": lambda: op.index_add(100, 16, 32),
    "embedding_bag": lambda: op.embedding_bag(1000, 64, 4, 8),
    "lerp": lambda: op.lerp((32,), weight=0.25),
    "lerp_inplace": lambda: op.lerp((32,), weight=0.25, in_place=True),
    "split": lambda: op.split((32, 24), 8, 1),
}
OVERHEAD = {
    f"{name}, {'jit' if jit else 'eager'}": small_call(build, jit)
    for jit in (True, False)
    for name, build in _SMALL_CALLS.items()
}


def program_cases(rows: int, width: int, count: int, side: int) -> dict[str, Case]:
    """Small programs around one op. Most were chosen because a custom call could lose there."""
    table, nodes = (rows, width), rows // 5
    cases = {
        "gradient of 8 lookups": timed(gradients.many_reads, *table, 8, 32, temporaries=True),
        **{
            f"gradient of {read} in a scan": timed(
                gradients.in_a_scan, read, *table, 50, 32, temporaries=True
            )
            for read in gradients.READS
        },
        "gradient of a tied table": timed(gradients.tied, *table, 32),
        "single unchecked lookups in a scan": timed(gradients.tiny_scan, *table, 1000),
        "mapped lookup and mean": timed(programs.mapped_mean, *table, count // 25, 16),
        "per-example gradients": timed(gradients.per_example, rows // 10, width, 32, 16),
        "gradient of a hierarchical model": timed(gradients.hierarchical, rows // 20, count),
        "forces between pairs": timed(gradients.forces, rows // 10, count),
        "lerp as a gate": timed(programs.lerp_gate, 2 * side, side),
        "lerp before a sum": timed(programs.lerp_and_sum, 2 * side, side),
        "split before a gate": timed(programs.split_gate, 2 * side, side),
        "segment sum": timed(programs.segment_sum, nodes, width // 2, count),
    }
    for narrow in (1, width // 8):
        cases[f"aggregate of width {narrow}"] = timed(programs.messages, nodes, narrow, count)
        cases[f"gradient of bags of width {narrow}"] = timed(
            gradients.narrow_bags, nodes, narrow, count // 8, 8
        )
    return cases


LAYERS = {
    **{
        f"gradient of 8 lookups, each in a {wrap.__name__}": timed(
            gradients.many_reads, 100_000, 64, 8, 256, wrap, temporaries=True
        )
        for wrap in (jax.jit, jax.checkpoint)
    },
    "lookup and MLP with gradient, 100,000 x 32": timed(
        programs.lookup_and_mlp, 100_000, 32, 1024, 8, 128
    ),
    "lookup and MLP with gradient, 1,000 x 16": timed(
        programs.lookup_and_mlp, 1000, 16, 128, 4, 32
    ),
    "moving average of 200 arrays": timed(programs.moving_average, 200, in_place=False),
    "moving average of 200 arrays, donated": timed(programs.moving_average, 200, in_place=True),
    "gated update, 256 x 256": timed(programs.gated_update, 256, 256),
    "gated update, 4,096 x 256": timed(programs.gated_update, 4096, 256),
    "attention with a split, 8 x 128 x 256": timed(programs.attention, 8, 128, 256, 4),
}

SCALING = {
    "embedding 1M x 64, from 200,000 ids": tenfold_ids(lambda n: op.embedding(M, 64, n), 200_000),
    **{
        f"embedding grad 100,000 x 64, from 200,000 {spread} ids": tenfold_ids(
            lambda n, spread=spread: op.embedding_grad(100_000, 64, n, spread=spread), 200_000
        )
        for spread in ("uniform", "zipf", "equal")
    },
    "gather 1-D, from 1M ids": tenfold_ids(lambda n: op.gather((M,), 0, count=n), M),
    "scatter_add 1-D, from 1M ids": tenfold_ids(lambda n: op.scatter_add((M,), 0, count=n), M),
    "scatter_add 1000 x 1500, first axis, from 1.5M ids": tenfold_ids(
        lambda n: op.scatter_add(ODD, 0, count=n), 1000
    ),
    "index_add 50,000 x 64, from 200,000 ids": tenfold_ids(
        lambda n: op.index_add(50_000, 64, n), 200_000
    ),
    "embedding_bag 1M x 64, from 4,096 bags of 40": tenfold_ids(
        lambda n: op.embedding_bag(M, 64, n, 40), 4096
    ),
    "migrate, from 400 tables": functools.partial(columns.tenfold_tables, 400),
}

MEMORY = {
    "TableSet.init 1M x 64": tables.making(M, 64, "float32"),
    "TableSet.init 1M x 64, bfloat16": tables.making(M, 64, "bfloat16"),
    "migrate 1M x 32 with Adam's state": columns.migrate,
    "top_k_rows 1M x 64, 256 queries": lambda _: measure.peak_memory(retrieval.alone(M, 256)),
    "top_k_rows 10M x 64, 256 queries": lambda _: measure.peak_memory(retrieval.alone(10 * M, 256)),
    "embedding 1M x 64, 262,144 ids": memory(op.embedding, M, 64, 262_144),
    "embedding grad 1M x 64, 65,536 ids": memory(op.embedding_grad, M, 64, 65_536),
    "embedding grad 1M x 64, 65,536 ids, bfloat16": memory(op.embedding_grad, M, 64, 65_536, BF16),
    "gather 2048 x 2048, first axis": memory(op.gather, SQUARE, 0),
    "scatter_add 2048 x 2048, first axis": memory(op.scatter_add, SQUARE, 0),
    "scatter_add 2048 x 2048, last axis, bfloat16": memory(op.scatter_add, SQUARE, 1, BF16),
    "index_add 500,000 rows of 64 into 50,000": memory(op.index_add, 50_000, 64, 500_000),
    "embedding_bag 1M x 64, 4,096 bags of 40": memory(op.embedding_bag, M, 64, 4096, 40),
    "Adagrad step 1M x 64, 16,384 ids": lambda _: measure.peak_memory(
        training.step(M, 64, (16_384,))
    ),
}

_STEPS = {
    "Adagrad step 1M x 64, 16,384 ids": (64, (16_384,)),
    "Adagrad step 1M x 64, 16,384 Zipf ids": (64, (16_384,), "zipf"),
    "row-wise Adagrad step 1M x 64, 4,096 bags of 40": (64, (4096, 40)),
    "row-wise Adagrad step 1M x 64, 4,096 Zipf bags of 40": (64, (4096, 40), "zipf"),
}
TRAINING = {
    **{name: timed_step(*args) for name, args in _STEPS.items()},
    "lazy(adamw) step 1M x 64, 16,384 ids": lambda method: measure.speed(
        training.lazy_adamw(M, 64, 16_384), method
    ),
    **{
        f"embedding_bag sum 1M x {width}, 4,096 bags of 40, {dtype}": timed(
            op.embedding_bag, M, width, 4096, 40, dtype
        )
        for dtype in ("float32", BF16)
        for width in (16, 32, 64, 128, 256)
    },
    "index_add 500,000 rows of 64 into 50,000 zeros": timed(
        op.index_add, 50_000, 64, 500_000, into_zeros=True
    ),
    "index_add 500,000 rows of 64 into 50,000, Zipf": timed(
        op.index_add, 50_000, 64, 500_000, spread="zipf"
    ),
    **{f"{name}, ten times the rows": tenfold_rows(*args) for name, args in _STEPS.items()},
}

_SPREADS = {"": "uniform", ", Zipf": "zipf"}
THREADS = {
    "embedding 1M x 64, 262,144 ids": threads.of(op.embedding, M, 64, 262_144),
    "embedding_bag 1M x 64, 4,096 bags of 40": threads.of(op.embedding_bag, M, 64, 4096, 40),
    **{
        name + suffix: threads.of(*args, spread=spread)
        for name, args in {
            "embedding grad 1M x 64, 65,536 ids": (op.embedding_grad, M, 64, 65_536),
            "embedding grad 100,000 x 64, 65,536 ids": (op.embedding_grad, 100_000, 64, 65_536),
            "index_add 500,000 rows of 64 into 50,000": (op.index_add, 50_000, 64, 500_000),
            "Adagrad update 1M x 64, 16,384 ids": (threads.update, M, 64, (16_384,)),
            "row-wise update 1M x 64, 4,096 bags of 40": (threads.update, M, 64, (4096, 40)),
        }.items()
        for suffix, spread in _SPREADS.items()
    },
    "scatter_add 1-D, 4M values into 10,000": threads.of(op.scatter_add, (10_000,), 0, count=4 * M),
    **{
        f"row-wise update, {how} of 100,000 x 64, 4,096 bags of 4": threads.of(
            threads.update, 100_000, 64, (4096, 4), tables=26, vmap=vmap
        )
        for how, vmap in {"26 tables": False, "vmap over 26": True}.items()
    },
    **{
        f"DLRM step{suffix}": threads.of(tables.our_step, tables.DLRM, s)
        for suffix, s in _SPREADS.items()
    },
    "index_add vmap over 26 of 20,000 rows of 64 into 5,000": threads.of(
        op.index_add_per_example, 26, 5000, 64, 20_000
    ),
}


TABLES = {
    **{
        f"step on {count} tables of width {width}, bags up to {longest}, Zipf{suffix}": contested(
            tables.step, tables.narrow(count, width, times * batch, longest), "zipf"
        )
        for times, suffix in [(1, ""), (3, ", 3 times the batch"), (10, ", 10 times the batch")]
        for count, width, batch, longest in [
            (26, 16, 4096, 1),
            (40, 32, 2048, 10),
            (12, 128, 2048, 20),
        ]
    },
    **{
        f"DLRM {build.__name__}{suffix}": contested(build, tables.DLRM, spread)
        for build in (tables.step, tables.lookup)
        for suffix, spread in _SPREADS.items()
    },
    **{
        f"{bits}-bit bags 1M x {width}, 4,096 bags of 40": contested(
            tables.quantized_bags, M, width, bits, 4096, 40
        )
        for bits in (8, 4)
        for width in (32, 64, 128, 256)
    },
    **{
        f"from_lists, 1M Arrow lists of up to {longest} {dtype}": contested(
            columns.from_lists, M, longest, dtype
        )
        for longest, dtype in [(20, "int64"), (20, "int32"), (4, "int64")]
    },
    "compiling a step on 260 tables": tables.compile_time(260),
    "compiling a step on 100 ragged features of one length": tables.compile_time(
        100, lambda _: 8192
    ),
    "compiling a step on 100 ragged features of different lengths": tables.compile_time(
        100, lambda number: 8192 + number
    ),
}

KEYS = {
    **{
        f"{build.__name__} 200,000 keys among 2M{suffix}": contested(build, 2 * M, spread)
        for build in (keys.find, keys.insert)
        for suffix, spread in _SPREADS.items()
    },
    **{
        f"insert with ten times the capacity{suffix}": functools.partial(
            keys.tenfold_capacity, 2 * M, spread
        )
        for suffix, spread in _SPREADS.items()
    },
    **{
        f"encode 200,000 short strings{suffix}": functools.partial(keys.encode, spread)
        for suffix, spread in _SPREADS.items()
    },
    "misses on a drifting Zipf stream": functools.partial(keys.misses, 2 * M),
}

RETRIEVAL = {
    **{
        f"best 100 of 1M x 64, {kind}, {count} queries": contested(retrieval.best, M, count, bits)
        for kind, bits in {"float32": 0, "8 bits": 8}.items()
        for count in (1, 8, 64, 256)
    },
    **{
        f"{count} queries, {hardship}": functools.partial(retrieval.slowdown, M, count, hardship)
        for hardship in retrieval.HARDSHIPS
        for count in (1, 8, 64, 256)
    },
}

_PASSES = {False: "forward", True: "both passes"}


def graph_cases(nodes: int, edges: int) -> dict[str, Case]:
    """Width 64. The peers take seconds for a maximum or attention, so those get fewer cases."""
    degrees = {"uniform": "uniform", "zipf": "power law"}
    every = list(itertools.product(degrees, _PASSES))
    cases = {}
    for reduce, chosen in {"sum": every, "max": [("uniform", False), ("zipf", True)]}.items():
        for spread, backward in chosen:
            cases[f"aggregate {reduce}, {degrees[spread]}, {_PASSES[backward]}"] = timed_passes(
                backward, graph.aggregate, nodes, edges, 64, reduce, spread
            )
    for spread, backward in every:
        name = f"sorted sum against CSR, {degrees[spread]}, {_PASSES[backward]}"
        cases[name] = contested(graph.against_csr, nodes, edges, 64, spread, backward)
    for spread, backward in [("zipf", False), ("uniform", True)]:
        cases[f"attention, 4 heads of 16, {degrees[spread]}, {_PASSES[backward]}"] = timed_passes(
            backward, graph.attention, nodes, edges, 4, 16, spread, temporaries=True
        )
    return cases


def indexing_cases(segments: int, rows: int, side: int) -> dict[str, Case]:
    square, size, into = (side, side), f"{side} x {side}", f"into {segments:,}"
    cases = {}
    for backward, passes in _PASSES.items():
        ops: dict[str, tuple[Any, ...]] = {
            f"index_select {rows:,} rows of {segments:,} x 32": (
                indexing.index_select,
                (segments, 32),
                0,
                rows,
            ),
            f"index_select {size}, last axis": (indexing.index_select, square, 1, side),
            f"index_copy half the rows of {rows:,} x 16": (indexing.index_copy, (rows, 16), 0),
            f"index_copy half the columns of {size}": (indexing.index_copy, square, 1),
            f"scatter half of each row of {size}": (indexing.scatter, square),
        }
        for reduce in ("sum", "mean", "max", "prod"):
            name = f"scatter_reduce {reduce} {size}, last axis"
            ops[name] = indexing.scatter_reduce, square, reduce, backward
        for reduce in ("sum", "mean", "max"):
            name = f"segment_reduce {reduce} {rows:,} x 32 {into}"
            ops[name] = indexing.segment_reduce, (rows, 32), segments, reduce
        name = f"segment_reduce max {rows:,} {into}"
        ops[name] = indexing.segment_reduce, (rows,), segments, "max"
        ops[f"segment_softmax {rows:,} {into}"] = indexing.segment_softmax, (rows,), segments
        ops[f"segment_softmax {rows:,} x 4 {into}"] = indexing.segment_softmax, (rows, 4), segments
        cases |= {f"{name}, {passes}": timed_passes(backward, *args) for name, args in ops.items()}
    return cases


def narrow_cases(rows: int, count: int) -> dict[str, Case]:
    cases = {}
    for width, (backward, passes) in itertools.product((1, 3, 8, 16), _PASSES.items()):
        ops: dict[str, tuple[Any, ...]] = {
            "embedding": (op.embedding, rows, width, count),
            "bags of 8": (op.embedding_bag, rows, width, count // 8, 8),
            "aggregate": (graph.aggregate, rows, count, width, "sum", "uniform"),
            "segment max": (indexing.segment_reduce, (count, width), rows, "max"),
        }
        for name, args in ops.items():
            title = f"{name} {rows:,} x {width}, {count:,} ids, {passes}"
            cases[title] = timed_passes(backward, *args)
    return cases


def _gpu_cases() -> dict[str, gpu.Case]:
    cases = {}
    for (suffix, spread), dtype in itertools.product(_SPREADS.items(), ("float32", BF16)):
        ops: dict[str, tuple[Any, ...]] = {}
        for width in (32, 128):
            table, size = (4 * M, width), f"4M x {width}"
            ops[f"embedding {size}, 1M ids"] = Group.LOOKUP, op.embedding, *table, M
            ops[f"embedding grad {size}, 1M ids"] = Group.SUM, op.embedding_grad, *table, M
            ops[f"index_add 1M rows of {width} into 100,000"] = (
                Group.SUM,
                op.index_add,
                100_000,
                width,
                M,
            )
        ops["embedding 50,257 x 768, 65,536 ids"] = Group.LOOKUP, op.embedding, 50_257, 768, 65_536
        ops["embedding grad 50,257 x 768, 65,536 ids"] = (
            Group.SUM,
            op.embedding_grad,
            50_257,
            768,
            65_536,
        )
        tail = suffix + ", bfloat16" * (dtype == BF16)
        for name, (group, build, *sizes) in ops.items():
            cases[name + tail] = gpu.Case(group, build, (*sizes, dtype, spread))
        for mode, width in [("sum", 32), ("sum", 128), ("mean", 128), ("max", 128)]:
            name = f"{mode} 4M x {width}, 65,536 bags of 16{tail}"
            args = (4 * M, width, 65_536, 16, dtype, spread, mode)
            cases[f"embedding_bag {name}"] = gpu.Case(Group.BAG, op.embedding_bag, args)
            cases[f"embedding_bag with grad, {name}"] = gpu.Case(
                Group.SUM, op.embedding_bag_grad, args
            )
    for suffix, spread in _SPREADS.items():
        for name, (batch, rule) in {
            "row-wise Adagrad step 4M x 64, 65,536 bags of 16": ((65_536, 16), "Adagrad"),
            **{
                f"{rule} step 4M x 64, 262,144 ids": ((262_144,), rule)
                for rule in ("Adagrad", "SGD", "lazy Adam")
            },
        }.items():
            cases[name + suffix] = gpu.Case(
                Group.STEP, training.queued_step, (4 * M, 64, batch, spread, rule)
            )
    return dict(sorted(cases.items()))


GPU = _gpu_cases()


RESEARCH = {
    "dot products of 256 gradients, 5,000 rows": timed(research.dot_products, 5000),
    "per-example clipping, 5,000 rows": timed(research.clipping, 5000),
    "Hessian-vector product, 1M rows": timed(research.hessian_product, M, temporaries=True),
    "hypergradient through 20 steps of SGD, 100,000 rows": timed(
        research.hypergradient, 100_000, 20, ja.optim.sgd, temporaries=True
    ),
    **{
        f"{build.__name__}, 1M to 10M rows": functools.partial(research.growth, build, M, 10 * M)
        for build in (research.dot_products, research.clipping, research.hessian_product)
    },
    "hypergradient through Adagrad on 1M rows, from 2 to 20 steps": functools.partial(
        research.growth, functools.partial(research.hypergradient, M), 2, 20
    ),
}


def model_cases(builders: Mapping[str, Any]) -> dict[str, Case]:
    return {
        f"{name}, {'gradient' if gradient else 'forward'}": timed(models.passes, build, gradient)
        for name, build in builders.items()
        for gradient in (False, True)
    }


SUITES = {
    "operators": Suite(OPERATORS),
    "sweep": Suite(SWEEP, turn_seconds=0.008),
    # These two look for differences of a few percent.
    "overhead": Suite(OVERHEAD, turn_seconds=0.005, rounds=21),
    "layers": Suite(LAYERS, turn_seconds=0.03, rounds=21),
    "programs": Suite(program_cases(100_000, 64, 200_000, 1024), rounds=9),
    "other-programs": Suite(program_cases(400_000, 24, 30_000, 300), rounds=9),
    "models": Suite(model_cases(models.GAINING)),
    "other-models": Suite(model_cases(models.OTHERS) | models.COSTS, rounds=15),
    "research": Suite(RESEARCH),
    "safety": Suite(safety.CASES, turn_seconds=0.03, rounds=21),
    "scaling": Suite(SCALING),
    # With a fixed, low threshold, glibc maps each large block afresh and unmaps it once freed.
    "memory": Suite(MEMORY, environment={"GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=65536"}),
    "training": Suite(TRAINING, turn_seconds=0.04),
    "indexing": Suite(indexing_cases(100_000, 2 * M, 2048)),
    "graph": Suite(graph_cases(100_000, 2 * M)),
    "narrow": Suite(narrow_cases(20_000, 200_000) | narrow_cases(M, 2 * M), turn_seconds=0.008),
    "tables": Suite(TABLES, turn_seconds=0.04),
    "keys": Suite(KEYS, turn_seconds=0.04),
    "retrieval": Suite(RETRIEVAL, turn_seconds=0.1),
    "host": Suite(
        {
            f"step on {count} tables of width {width}, bags of {bag}": contested(
                host.step, count, width, bag
            )
            for count, width, bag in [(26, 32, 4), (26, 32, 20), (4, 128, 40)]
        },
        turn_seconds=0.3,
        environment={"JAX_NUM_CPU_DEVICES": "2"},
    ),
    "threads": Suite(THREADS, rounds=7, on_each_core_count=True),
    # JAX would otherwise take most of the memory at once, and leave too little for PyTorch.
    "gpu": Suite(GPU, environment={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, on_gpu=True),
}


def select(suite: str, substring: str) -> dict[str, Case]:
    return {name: case for name, case in SUITES[suite].cases.items() if substring in name}
