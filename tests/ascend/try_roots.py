"""Run as a script with a JSON object that maps names to values of ASCEND_HOME_PATH.

Reports what happens under each, in order. A process keeps the first CANN that loads.
"""

import json
import os
import sys

import jax.numpy as jnp

import jax_aclnn as ja


def attempt(root):
    os.environ["ASCEND_HOME_PATH"] = root
    report = ja.info()["ascend"]
    start = jnp.copy(jnp.array([1.0, 2.0]))
    try:
        with ja.backend("ascend"):
            pieces = ja.split(ja.gather(ja.lerp_inplace(start, 5.0, 0.25), 0, [1, 0]), 1)
        report["result"] = [piece.item() for piece in pieces]
    except RuntimeError as error:
        report["error"] = str(error)
        report["on_cpu"] = ja.gather(start, 0, [1, 0]).tolist()
    return report


print(json.dumps({name: attempt(root) for name, root in json.loads(sys.argv[1]).items()}))
