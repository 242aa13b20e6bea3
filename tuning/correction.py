"""Fits the perceptron that src/kernels/gemm/host/correction.hpp describes."""

from typing import NamedTuple

import numpy as np
import torch
from data import Data

UNITS, MOST_SAVED, MOST_ADDED = 64, 0.2, 0.8
STEPS, LEARNING_RATE, WEIGHT_DECAY = 2000, 0.03, 0.4
NEAR_TIE = 0.04  # Estimates this close count as almost equally chosen, which makes the loss smooth.
DROPOUT = 0.2  # It is the same for all the variants of a problem, so that it does not blur their order.
OUTPUT_SCALE = 0.1  # Most corrections are about this large.


class Correction(NamedTuple):
    """It takes the features as they are. Its members are in the order of the C++ struct's."""

    biases: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray

    def log_factors(self, features: np.ndarray) -> np.ndarray:
        """Rows with no features belong to a model that has no correction."""
        sums = np.maximum(features @ self.weights + self.biases, 0) @ self.outputs
        return bounded(torch.tensor(sums)).numpy() * features.any(axis=1)

    def initializer(self) -> str:
        def braced(values: np.ndarray) -> str:
            return "{" + ", ".join(f"{value:g}" for value in values) + "}"

        rows = ",\n".join(map(braced, self.weights))
        return f"{MOST_SAVED}, {MOST_ADDED},\n{braced(self.biases)},\n{braced(self.outputs)},\n{{{{{rows}}}}}"


def bounded(sums: torch.Tensor) -> torch.Tensor:
    bound = torch.where(sums < 0, MOST_SAVED, MOST_ADDED)
    return sums * bound / torch.hypot(bound, sums)


def fit(data: Data, estimates: np.ndarray, features: np.ndarray) -> Correction:
    """The loss has the same three parts as that of the constants."""
    used, has_features = ~data.held_out[data.group], features.any(axis=1)
    mean, spread = features[used & has_features].mean(axis=0), features[used & has_features].std(axis=0)
    spread[spread == 0] = np.inf  # A feature that never varies gets no weight.
    inputs, corrects, errors, interest, loss = (
        torch.tensor(values[used], dtype=torch.float32)
        for values in ((features - mean) / spread, has_features, estimates - data.measured, data.interest, data.loss)
    )
    group = torch.tensor(data.group[used])

    def total(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(data.held_out)).index_add(0, group, values)[group]

    torch.manual_seed(0)
    hidden, output = torch.nn.Linear(len(mean), UNITS), torch.nn.Linear(UNITS, 1, bias=False)
    optimizer = torch.optim.AdamW([*hidden.parameters(), *output.parameters()], weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEPS)
    for _ in range(STEPS):
        kept = torch.nn.functional.dropout(torch.ones(len(data.held_out), UNITS), DROPOUT)[group]
        error = errors + corrects * bounded(OUTPUT_SCALE * output(hidden(inputs).relu() * kept)[:, 0])
        bias = total(error * interest)
        chance = ((bias - error - loss) / NEAR_TIE).clamp(-40, 40).exp()
        optimizer.zero_grad()
        (interest * ((error - bias).abs() + 0.1 * bias.abs()) + 1.2 * loss * chance / total(chance)).sum().backward()
        optimizer.step()
        schedule.step()

    weights = (hidden.weight.detach().numpy() / spread).T.astype(float).round(3)
    biases = hidden.bias.detach().numpy() - mean @ weights
    return Correction(
        biases.round(3), (OUTPUT_SCALE * output.weight.detach().numpy()[0].astype(float)).round(4), weights
    )
