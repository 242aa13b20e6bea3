"""Fits the cost models to their timings, writes each fitted_constants.hpp, and prints the regret: fit.py [ROUTE]

It needs SciPy and no GPU. It starts from the guesses in cost_model.hpp, and never sees the problems of held_out.txt.
A problem's regret is how much longer the model's choice takes than the best variant that was timed.
"""

import sys

import model
import numpy as np
from scipy.optimize import least_squares

NEAR_TIE = 0.012  # Estimates this close count as almost equally chosen, which makes the loss smooth.

HEADER = """// tuning/fit.py writes this file.
#pragma once

#include "{folder}/cost_model.hpp"

namespace tilewright::{space} {{

inline constexpr {variable}{{
{members}}};

}}  // namespace tilewright::{space}
"""


class Data:
    """Every timing, in a flat array in which each problem of each card is one group."""

    def __init__(self, family: model.Family) -> None:
        self.library = family.library
        held_out = set(family.problems("held_out.txt"))
        groups = []
        for path in sorted((family.folder / "timings").glob("*.tsv")):
            timings = model.read_timings(path)
            for problem, times in timings.times.items():
                groups.append((path.stem, problem, list(times.values())))
                for variant in times:
                    self.library.add_row(problem.encode(), timings.bandwidth, variant.encode())
        self.cards = np.array([card for card, _, _ in groups])
        self.problems = np.array([problem for _, problem, _ in groups])
        self.held_out = np.array([problem in held_out for _, problem, _ in groups])
        self.measured = np.log(np.concatenate([times for _, _, times in groups]))
        self.group = np.repeat(np.arange(len(groups)), [len(times) for _, _, times in groups])
        self.starts = np.flatnonzero(np.diff(self.group, prepend=-1))
        self.loss = self.over_least(self.measured)

    def over_least(self, values: np.ndarray) -> np.ndarray:
        return values - np.minimum.reduceat(values, self.starts)[self.group]

    def mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.group, values * weights) / np.bincount(self.group, weights)

    def estimated(self, constants: np.ndarray) -> np.ndarray:
        times = np.empty_like(self.measured)
        self.library.estimate_rows(constants.ctypes, times.ctypes)
        return np.log(times)

    def regret(self, constants: np.ndarray) -> np.ndarray:
        return np.expm1(self.mean(self.loss, self.over_least(self.estimated(constants)) == 0))


def fit(data: Data, guesses: np.ndarray) -> np.ndarray:
    """Weighs errors between a problem's variants, a little its overall error, and the time that its choice loses."""
    used = ~data.held_out
    interest = 1 / (1 + 8 * data.loss)  # Slow variants need only be known to be slow.
    interest /= np.bincount(data.group, interest)[data.group]

    def residuals(change: np.ndarray, choice_weight: float) -> np.ndarray:
        estimates = data.estimated(guesses * np.exp(change))
        error = estimates - data.measured
        bias = data.mean(error, interest)
        within = (error - bias[data.group]) * np.sqrt(interest)
        lost = data.mean(data.loss, np.exp(-data.over_least(estimates) / NEAR_TIE))
        return np.concatenate([within[used[data.group]], 0.25 * bias[used], choice_weight * lost[used], 0.03 * change])

    # The loss of the choices has many local minima, so it joins only once the times are about right.
    change = np.zeros_like(guesses)
    for weight in (0.0, 1.2, 4.0):
        change = least_squares(
            residuals, change, args=(weight,), bounds=(-4, 4), loss="soft_l1", f_scale=0.08, max_nfev=30
        ).x
    return np.array([float(f"{value:.3g}") for value in guesses * np.exp(change)])


def refit(family: model.Family) -> None:
    data, guesses = Data(family), family.guesses()
    constants = fit(data, np.array(list(guesses.values())))
    for part in family.models:
        members = "".join(
            f"    .{name.removeprefix(part.prefix)} = {value:g},\n"
            for name, value in zip(guesses, constants, strict=True)
            if name.startswith(model.STREAM) == bool(part.prefix)
        )
        text = HEADER.format(folder=part.folder, space=part.namespace, variable=part.variable, members=members)
        (model.ROOT / "src" / part.folder / "fitted_constants.hpp").write_text(text)
    regret = data.regret(constants)
    for card in np.unique(data.cards):
        for label, split in (("fitted", ~data.held_out), ("held out", data.held_out)):
            chosen = regret[split & (data.cards == card)]
            if len(chosen) > 0:
                figures = f"mean regret {chosen.mean():.1%}, worst {chosen.max():.1%}"
                print(f"{family.route} on {card}, {len(chosen)} problems {label}: {figures}")


if __name__ == "__main__":
    for family in model.FAMILIES:
        if sys.argv[1:] in ([], [family.route]):
            refit(family)
