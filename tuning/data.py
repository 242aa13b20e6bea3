"""A family's timings as arrays, beside its model's estimates. Times are logarithms."""

import model
import numpy as np


class Data:
    """Every timing, in a flat array in which each problem of each card is one group.

    Other GPUs have only `stream`, so its variants are a group of their own too.
    """

    def __init__(self, family: model.Family) -> None:
        self.library = family.library
        held_out = set(family.problems("held_out.txt"))
        groups = []
        for path in sorted((family.folder / "timings").glob("*.tsv")):
            timings = model.read_timings(path)
            for problem, times in timings.times.items():
                shared = {name: time for name, time in times.items() if name.startswith(model.STREAM)}
                for card, group in ((path.stem, times), (f"{path.stem} with `stream` alone", shared)):
                    if group:
                        groups.append((card, problem, list(group.values())))
                    for variant in group:
                        self.library.add_row(problem.encode(), timings.bandwidth, variant.encode())
        self.cards = np.array([card for card, _, _ in groups])
        self.held_out = np.array([problem in held_out for _, problem, _ in groups])
        self.measured = np.log(np.concatenate([times for _, _, times in groups]))
        self.group = np.repeat(np.arange(len(groups)), [len(times) for _, _, times in groups])
        self.starts = np.flatnonzero(np.diff(self.group, prepend=-1))
        self.loss = self.over_least(self.measured)
        self.interest = 1 / (1 + 8 * self.loss)  # Slow variants need only be known to be slow.
        self.interest /= np.bincount(self.group, self.interest)[self.group]

    def over_least(self, values: np.ndarray) -> np.ndarray:
        return values - np.minimum.reduceat(values, self.starts)[self.group]

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.group, values * weights) / np.bincount(self.group, weights)

    def analysed(self, constants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The logarithm of each estimate before its correction, and its features."""
        times = np.empty_like(self.measured)
        features = np.empty((len(times), self.library.count_features()), np.float32)
        self.library.analyse_rows(constants.ctypes, times.ctypes, features.ctypes)
        return np.log(times), features

    def regret(self, estimates: np.ndarray) -> np.ndarray:
        return np.expm1(self.mean(self.loss, self.over_least(estimates) == 0))
