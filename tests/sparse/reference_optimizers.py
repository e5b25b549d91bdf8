"""The optimizers in float64 NumPy, one parameter at a time."""

import numpy as np


class _Optimizer:
    """Holds `param` and `state`, a dict with the library's field names."""

    fields = ()

    def __init__(self, param, learning_rate):
        self.param = np.array(param, np.float64)
        self.state = {field: np.zeros_like(self.param) for field in self.fields}
        self.learning_rate = learning_rate
        self.count = 0

    def step(self, grad, rows=...):
        """Applies a dense gradient to the distinct `rows`, or to the whole parameter."""
        rate = self.learning_rate
        rate = self.rate = float(rate(self.count)) if callable(rate) else rate
        self.count += 1
        self.param[rows] -= rate * self.direction(np.asarray(grad, np.float64)[rows], rows)

    def step_on_rows(self, ids, values):
        grad = np.zeros_like(self.param)
        np.add.at(grad, ids, values)
        self.step(grad, np.unique(ids))


class Sgd(_Optimizer):
    def direction(self, grad, rows):
        return grad


class Adagrad(_Optimizer):
    fields = ("sum_of_squares",)

    def __init__(self, param, learning_rate, initial_accumulator_value=0.0, eps=1e-10):
        super().__init__(param, learning_rate)
        self.state["sum_of_squares"] += initial_accumulator_value
        self.eps = eps

    def direction(self, grad, rows):
        total = self.state["sum_of_squares"]
        total[rows] += grad**2
        return grad / (np.sqrt(total[rows]) + self.eps)


class RowwiseAdagrad(_Optimizer):
    def __init__(self, param, learning_rate, eps=1e-8):
        super().__init__(param, learning_rate)
        self.state["sum_of_squares"] = np.zeros(self.param.shape[:1])
        self.eps = eps

    def direction(self, grad, rows):
        within_row = tuple(range(1, grad.ndim))
        total = self.state["sum_of_squares"]
        total[rows] += (grad**2).mean(within_row)
        return grad / np.expand_dims(np.sqrt(total[rows]) + self.eps, within_row)


class LazyAdam(_Optimizer):
    fields = ("mu", "nu")

    def __init__(self, param, learning_rate, b1=0.9, b2=0.999, eps=1e-8):
        super().__init__(param, learning_rate)
        self.b1, self.b2, self.eps = b1, b2, eps

    def direction(self, grad, rows):
        mu, nu = self.state["mu"], self.state["nu"]
        mu[rows] = self.b1 * mu[rows] + (1 - self.b1) * grad
        nu[rows] = self.b2 * nu[rows] + (1 - self.b2) * self.squared(grad)
        correction = np.sqrt(1 - self.b2**self.count) / (1 - self.b1**self.count)
        # SparseAdam's eps for some rows, and Adam's for a dense gradient.
        eps = self.eps * np.sqrt(1 - self.b2**self.count) if rows is ... else self.eps
        root = np.expand_dims(np.sqrt(nu[rows]), tuple(range(nu.ndim, mu.ndim)))
        return correction * mu[rows] / (root + eps)

    def squared(self, grad):
        return grad**2


class RowwiseAdam(LazyAdam):
    def __init__(self, param, learning_rate, **options):
        super().__init__(param, learning_rate, **options)
        self.state["nu"] = np.zeros(self.param.shape[:1])

    def squared(self, grad):
        return (grad**2).mean(tuple(range(1, grad.ndim)))


class Ftrl(_Optimizer):
    """McMahan et al. (2013), algorithm 1, with any power and with Keras's `2 * l2`.

    Each cell's first proximal term is centred on the weight that it has at its first gradient.
    """

    fields = ("sum_of_squares", "linear")

    def __init__(
        self,
        param,
        learning_rate,
        learning_rate_power=-0.5,
        initial_accumulator_value=0.1,
        l1=0.0,
        l2=0.0,
        beta=0.0,
    ):
        super().__init__(param, learning_rate)
        self.state["sum_of_squares"] += initial_accumulator_value
        self.power, self.l1, self.l2, self.beta = -learning_rate_power, l1, l2, beta
        self.start, self.is_new = initial_accumulator_value, np.ones(self.param.shape, bool)
        self.state["linear"] += self.centred(
            learning_rate(0) if callable(learning_rate) else learning_rate
        )

    def centred(self, rate):
        return -self.param * ((self.beta + self.start**self.power) / float(rate) + 2 * self.l2)

    def direction(self, grad, rows):
        n, z, rate = self.state["sum_of_squares"], self.state["linear"], self.rate
        waits = self.is_new[rows] & (grad == 0)
        z[rows] = np.where(self.is_new[rows] & ~waits, self.centred(rate)[rows], z[rows])
        self.is_new[rows] = waits
        sigma = ((n[rows] + grad**2) ** self.power - n[rows] ** self.power) / rate
        z[rows] += grad - sigma * self.param[rows]
        n[rows] += grad**2
        shrunk = np.sign(z[rows]) * np.maximum(abs(z[rows]) - self.l1, 0)
        weights = -shrunk / ((self.beta + n[rows] ** self.power) / rate + 2 * self.l2)
        return np.where(waits, 0, self.param[rows] - weights) / rate


REFERENCES = {
    "sgd": Sgd,
    "adagrad": Adagrad,
    "rowwise_adagrad": RowwiseAdagrad,
    "lazy_adam": LazyAdam,
    "rowwise_adam": RowwiseAdam,
    "ftrl": Ftrl,
}


def train_on_squared_error(name, table, batches, learning_rate=0.1, **options):
    """The optimizer after a step of `training.squared_error` on each batch."""
    reference = REFERENCES[name](table, learning_rate, **options)
    for ids, targets in batches:
        reference.step_on_rows(ids, reference.param[ids] - targets)
    return reference
