"""`tilewright check` must catch a fault in any output, under any feature."""

import inspect

import pytest
import torch
from helpers import ACTIVATIONS, FORMATS, GATED, UNGATED

from tilewright._check import CHECKED, faults
from tilewright.ops import OPS

by_op = pytest.mark.parametrize("op", CHECKED, ids=[op.name for op in CHECKED])
HINTS = {"precision", "batch_invariant", "gated", "quantize_input"}  # These change no exact result.


def catches(op, cases, faulty):
    return any(next(faults(op._replace(function=faulty), case, [None]), None) for case in cases)


def features_of(op):
    parameters = inspect.signature(op.function).parameters.values()
    return [each for each in parameters if each.default is not each.empty and each.name != "algo"]


@by_op
def test_one_wrong_element_is_caught_in_each_output_of_each_case(op):
    def spoiled(place):
        def function(**arguments):
            results = op.function(**arguments)
            name = op.outputs[place]
            results_in_order = results if isinstance(results, tuple) else [results, None]
            output = arguments[name] if name in arguments else results_in_order[place]
            if output is None:
                raise ValueError("this case has no such output")
            last = output[(-1,) * output.dim()]
            last.copy_(torch.where(last.float() == 0, 64, 0).float())
            return results

        return function

    for case in op.checks():
        assert not catches(op, [case], op.function), case.label
        for place, name in enumerate(op.outputs):
            assert catches(op, [case], spoiled(place)), (case.label, name)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_ignoring_any_argument_is_caught(op):
    cases = list(op.checks())
    for feature in features_of(op):
        using = [case for case in cases if case.arguments.get(feature.name, feature.default) is not feature.default]
        assert using, f"no case gives {feature.name}"

        def ignoring(feature=feature, **arguments):
            return op.function(**arguments | {feature.name: feature.default})

        assert feature.name in HINTS or catches(op, using, ignoring), feature.name


@pytest.mark.parametrize("name", ["linear", "scaled_linear", "conv2d"])
def test_one_activation_computed_as_another_is_caught(name):
    op = OPS[name]
    cases = list(op.checks())
    for activation in (UNGATED if name == "conv2d" else ACTIVATIONS)[1:]:
        using = [case for case in cases if case.arguments.get("activation") == activation]
        assert using, activation
        for other in GATED if activation in GATED else UNGATED:
            same = activation == other or {activation, other} == {"silu", "swish"}

            def swapped(other=other, **arguments):
                return op.function(**arguments | {"activation": other})

            caught = catches(op, using, swapped)
            assert caught != same, (activation, other)


@pytest.mark.parametrize("name", ["causal_conv1d_varlen", "causal_conv1d_update"])
def test_states_that_are_not_updated_are_caught(name):
    op = OPS[name]
    states = op.outputs[1]
    for case in op.checks():
        if case.arguments[states] is not None:
            stale = op._replace(function=lambda **given: op.function(**given | {states: given[states].clone()}))
            assert list(faults(stale, case, [None])) == [f"default ({states})"], case.label


def test_every_kind_of_packed_weight_is_multiplied():
    weights = [case.arguments["weight"] for case in OPS["linear"].checks()]
    kinds = {weight._description[2:5] for weight in weights if not isinstance(weight, torch.Tensor)}
    expected = [(format, False) for format in FORMATS] + [("fp8", True), ("int8", True)]
    assert kinds == {(format, gated, blocks) for format, blocks in expected for gated in (False, True)}
