"""Fits `Rates` in src/cuda/gemm/sm90/host/cost_model.hpp to what sweep.py timed, and rewrites it: fit.py TIMINGS ...

It needs SciPy. The fit weighs errors between a problem's variants, and the time that the model's choices lose.
"""

import json
import pathlib
import re
import sys

import model
import numpy as np
from scipy.optimize import least_squares

RATE = re.compile(r"\b(\w+) = (\d[\d.e-]*)")
NEAR_TIE = 0.012  # estimates this close count as almost equally chosen, which makes the loss smooth


def main(*paths: str) -> None:
    header, library = model.SOURCES / "cost.hpp", model.compiled()
    source = header.read_text()
    present = np.array([float(value) for _, value in RATE.findall(source)])
    records = [json.loads(line) for path in paths for line in pathlib.Path(path).read_text().splitlines()]
    for record in records:
        for variant in record["times"]:
            library.add_row(model.described(record["problem"], record["bandwidth"]), variant.encode())
    measured = np.log([time for record in records for time in record["times"].values()])
    group = np.repeat(np.arange(len(records)), [len(record["times"]) for record in records])
    starts = np.flatnonzero(np.diff(group, prepend=-1))

    def over_least(values: np.ndarray) -> np.ndarray:
        return values - np.minimum.reduceat(values, starts)[group]

    def mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.bincount(group, values * weights) / np.bincount(group, weights)

    def estimated(change: np.ndarray) -> np.ndarray:
        times, rates = np.empty_like(measured), present * np.exp(change)
        library.estimate_rows(rates.ctypes, times.ctypes)
        return np.log(times)

    loss = over_least(measured)
    interest = 1 / (1 + 8 * loss)  # slow variants need only be known to be slow
    interest /= np.bincount(group, interest)[group]

    def residuals(change: np.ndarray) -> np.ndarray:
        estimates = estimated(change)
        error = estimates - measured
        bias = mean(error, interest)
        lost = mean(loss, np.exp(-over_least(estimates) / NEAR_TIE))
        return np.concatenate([(error - bias[group]) * np.sqrt(interest), 0.15 * bias, 1.2 * lost, 0.1 * change])

    unchanged = np.zeros_like(present)
    fitted = least_squares(residuals, unchanged, bounds=(-3, 3), loss="soft_l1", f_scale=0.08, max_nfev=25).x
    for label, change in (("before", unchanged), ("after", fitted)):
        print(f"{label}: choices lose {mean(loss, over_least(estimated(change)) == 0).mean():.2%} on average")
    values = iter(present * np.exp(fitted))
    header.write_text(RATE.sub(lambda rate: f"{rate[1]} = {float(f'{next(values):.3g}'):g}", source))


if __name__ == "__main__":
    main(*sys.argv[1:])
