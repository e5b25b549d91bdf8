"""CANN's statuses and modes, and steps that tests of the simulator share."""

import numpy as np

W = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
NULLPTR, INVALID, FAULT, INNER_NULLPTR = 161001, 161002, 507035, 561103
NO_KERNEL, UNINITIALIZED, REPEATED = 561003, 100001, 100002
SUM, MEAN, MAX = range(3)


def reopen(acl):
    """Clears a fault."""
    assert (acl.aclrtResetDevice(0), acl.aclrtSetDevice(0)) == (0, 0)


def assert_violation(sim, text):
    assert any(text in violation for violation in sim.violations), sim.violations
    sim.clear()


def lookup(acl, ids=(2, 0)):
    return acl.tensor(W), acl.tensor(ids), acl.tensor(np.zeros((len(ids), 2), np.float32))
