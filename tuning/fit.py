"""Fits the cost models to their timings, writes their fitted headers, and prints the regret: fit.py [ROUTE]

It needs SciPy, PyTorch and no GPU. It starts from the guesses in cost_model.hpp, and never sees the problems of
held_out.txt. A problem's regret is how much longer the model's choice takes than the best variant that was timed.
"""

import sys

import correction
import model
import numpy as np
from data import Data
from scipy.optimize import least_squares

NEAR_TIE = 0.012  # Estimates this close count as almost equally chosen, which makes the loss smooth.

HEADER = """// tuning/fit.py writes this file.
#pragma once

#include "{folder}/cost_model.hpp"

namespace tilewright::{space} {{

{definition}

}}  // namespace tilewright::{space}
"""

CORRECTION = """// clang-format off
// NOLINTBEGIN(modernize-use-std-numbers): a weight may lie near any constant.
inline constexpr Correction<kCostFeatures> kFittedCorrection{{
{}}};
// NOLINTEND(modernize-use-std-numbers)
// clang-format on"""


def fit(data: Data, guesses: np.ndarray) -> np.ndarray:
    """Weighs errors between a problem's variants, a little its overall error, and the time that its choice loses."""
    used = ~data.held_out

    def residuals(change: np.ndarray, choice_weight: float) -> np.ndarray:
        estimates = data.analysed(guesses * np.exp(change))[0]
        error = estimates - data.measured
        bias = data.mean(error, data.interest)
        within = (error - bias[data.group]) * np.sqrt(data.interest)
        lost = data.mean(data.loss, np.exp(-data.over_least(estimates) / NEAR_TIE))
        return np.concatenate([within[used[data.group]], 0.25 * bias[used], choice_weight * lost[used], 0.03 * change])

    # The loss of the choices has many local minima, so it joins only once the times are about right.
    change = np.zeros_like(guesses)
    for weight in (0.0, 1.2):
        change = least_squares(residuals, change, args=(weight,), loss="soft_l1", f_scale=0.08, max_nfev=30).x
    return np.array([float(f"{value:.3g}") for value in guesses * np.exp(change)])


def write_header(part: model.Model, name: str, definition: str) -> None:
    text = HEADER.format(folder=part.folder, space=part.namespace, definition=definition)
    (model.ROOT / "src" / part.folder / name).write_text(text)


def refit(family: model.Family) -> None:
    data, guesses = Data(family), family.guesses()
    constants = fit(data, np.array(list(guesses.values())))
    for part in family.models:
        members = "".join(
            f"    .{name.removeprefix(part.prefix)} = {value:g},\n"
            for name, value in zip(guesses, constants, strict=True)
            if name.startswith(model.STREAM) == bool(part.prefix)
        )
        write_header(part, "fitted_constants.hpp", f"inline constexpr {part.variable}{{\n{members}}};")
    estimates, features = data.analysed(constants)
    fitted = correction.fit(data, estimates, features)
    write_header(family.models[0], "fitted_correction.hpp", CORRECTION.format(fitted.initializer()))
    plain, regret = data.regret(estimates), data.regret(estimates + fitted.log_factors(features))
    for card in np.unique(data.cards):
        for label, split in (("fitted", ~data.held_out), ("held out", data.held_out)):
            if (chosen := split & (data.cards == card)).any():
                figures = f"mean regret {regret[chosen].mean():.1%}, worst {regret[chosen].max():.1%}"
                print(f"{family.route} on {card}, {chosen.sum()} problems {label}: {figures}", end="")
                print(f"; without the correction {plain[chosen].mean():.1%} and {plain[chosen].max():.1%}")


if __name__ == "__main__":
    for family in model.FAMILIES:
        if sys.argv[1:] in ([], [family.route]):
            refit(family)
