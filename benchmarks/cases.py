"""The kinds of case: each pairs a way to build inputs with a way to measure them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from . import measure, training
from .contenders import Contest, Workload, contest, with_backward
from .measure import Method, Row

Case = Callable[[Method], Row]
Builder = Callable[..., Workload]

M = 1_000_000


def timed(build: Builder, *args: Any, temporaries: bool = False, **options: Any) -> Case:
    def case(method: Method) -> Row:
        with jax.enable_x64(options.get("id_dtype") == "int64"):
            work = build(*args, **options)
            row = measure.speed(contest(work), method)
            return row | {"temporary_bytes": measure.temporary_bytes(work)} if temporaries else row

    return case


def timed_passes(backward: bool, build: Builder, *args: Any, temporaries: bool = False) -> Case:
    passes = (lambda *args: with_backward(build(*args))) if backward else build
    return timed(passes, *args, temporaries=temporaries)


def small_call(build: Callable[[], Workload], jit: bool) -> Case:
    def case(method: Method) -> Row:
        work = dataclasses.replace(build(), torch={}, moved_bytes=None)
        if jit:  # Converting a Python scalar on every call would hide part of any difference.
            work.args = jax.device_put(work.args)
        return measure.speed(contest(work, jit=jit), method)

    return case


def tenfold_ids(build: Callable[[int], Workload], count: int) -> Case:
    return lambda method: measure.growth(contest(build(count)), contest(build(10 * count)), method)


def timed_step(*args: Any) -> Case:
    return lambda method: measure.speed(training.step(M, *args), method)


def tenfold_rows(*args: Any) -> Case:
    return lambda method: measure.growth(
        training.step(M, *args), training.step(10 * M, *args), method
    )


def memory(build: Builder, *args: Any) -> Case:
    return lambda _: measure.peak_memory(contest(build(*args)))


def contested(build: Callable[..., Contest], *args: Any) -> Case:
    return lambda method: measure.speed(build(*args), method)
