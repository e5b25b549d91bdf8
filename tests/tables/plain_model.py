"""Tables and their optimizers in NumPy, with one array for each table and a loop over its rows."""

import dataclasses

import numpy as np

RATE = 0.05
# The state of each rule: its parts, with their first value and whether they have one for each cell.
STATES = {
    "sgd": {},
    "adagrad": {"squares": (0, True)},
    "rowwise_adagrad": {"squares": (0, False)},
    # Without penalties, FTRL from the given weights takes Adagrad's steps.
    "ftrl": {"squares": (0.1, True)},
    "lazy_adam": {"squares": (0, True), "means": (0, True)},
    "rowwise_adam": {"squares": (0, False), "means": (0, True)},
}


def rule_of(group):
    """A group is named for its rule, and may have a number after it."""
    return group.rstrip("0123456789")


@dataclasses.dataclass
class PlainTable:
    group: str
    weights: np.ndarray
    state: dict

    @classmethod
    def of(cls, group, weights):
        rows, width = weights.shape
        parts = STATES[rule_of(group)].items()
        state = {k: np.full((rows, width if wide else 1), float(x)) for k, (x, wide) in parts}
        return cls(group, np.array(weights, float), state)

    def put(self, rows, other):
        self.weights[rows] = other.weights
        for name, part in other.state.items():
            self.state[name][rows] = part

    def step(self, row, gradient, count):
        rule, state = rule_of(self.group), {name: x[row] for name, x in self.state.items()}
        squares = (gradient**2).mean() if rule.startswith("rowwise") else gradient**2
        if rule.endswith("adam"):
            state["means"] += 0.1 * (gradient - state["means"])
            state["squares"] += 0.001 * (squares - state["squares"])
            gradient = state["means"] / (1 - 0.9**count)
            gradient = gradient / np.sqrt(state["squares"] / (1 - 0.999**count))
        elif rule != "sgd":
            state["squares"] += squares
            gradient = gradient / np.sqrt(state["squares"])
        self.weights[row] -= RATE * gradient


@dataclasses.dataclass
class PlainModel:
    tables: dict
    counts: dict  # Of steps, by group.

    def means(self, table, bags):
        weights = self.tables[table].weights
        return np.array([weights[b[b >= 0]].sum(0) / max((b >= 0).sum(), 1) for b in bags])

    def train(self, reads, target):
        """`reads` has a table and its bags for each feature. Each mean is drawn to `target`."""
        gradients = {}
        for table, bags in reads:
            for bag, mean in zip(bags, self.means(table, bags), strict=True):
                for row in (named := bag[bag >= 0]):
                    share = (mean - target) / len(named)
                    gradients[table, row] = gradients.get((table, row), 0) + share
        self.counts = {group: count + 1 for group, count in self.counts.items()}
        for (name, row), gradient in gradients.items():
            self.tables[name].step(row, gradient, self.counts[self.tables[name].group])

    def moved_to(self, fresh, renamed):
        """`fresh` is a new table for each name of the changed model."""
        counts = {}
        for name, old in self.tables.items():
            if (new := fresh.get(renamed.get(name, name))) is None:
                continue
            keeps_state = rule_of(new.group) == rule_of(old.group)
            new.put(slice(len(old.weights)), old if keeps_state else old.of(new.group, old.weights))
            if keeps_state:
                counts.setdefault(new.group, self.counts[old.group])
        groups = {table.group for table in fresh.values()}
        return PlainModel(fresh, {g: self.counts.get(g, counts.get(g, 0)) for g in groups})
