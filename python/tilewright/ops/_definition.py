"""The parts of an operation's definition."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tilewright import _native
from tilewright._bench.cases import Suite
from tilewright._frameworks import Tensor

Function = Callable[..., Any]


def torch_must_see(*tensors: Tensor) -> bool:
    """Whether a call must go through its operator: for tracing, autograd, autocast or a tensor subclass."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_dynamo_compiling():
        return isinstance(tensors[0], torch.Tensor)
    return _native.torch_must_see(tensors)


class Operator:
    """One of `torch.ops.tilewright`. It is called as its function in the binding is, and stands in for that function.

    The binding takes the schema's arguments in order, with one exception. Where the schema has `out_dtype`, the binding
    takes `out`, and then one tuple of the arguments from `out_dtype` on.

    `fake` and `differentiable` are given those arguments of the schema that they name, directly or through `aliases`.
    `fake` returns empty results, for sizes that may be symbolic. Gradients are those of `differentiable`; an operator
    without one has none. `autocasts` is the number of leading arguments that autocast applies to. `kernel` replaces
    the binding's function of the operator's name.

    A schema that writes to an argument defines two operators. `name_` writes in place. `name` returns the new value
    as a second result, so that it can have a gradient.
    """

    def __init__(
        self,
        schema: str,
        fake: Function,
        differentiable: Function | None = None,
        autocasts: int = 0,
        kernel: Function | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self.name = schema[: schema.index("(")]
        self.schema = schema.removeprefix(self.name)
        declarations = self.schema[1 : self.schema.index(") ->")].split(", ")
        self.parameters = tuple(declaration.split()[-1] for declaration in declarations)
        self.mutated = next((declaration.split()[-1] for declaration in declarations if "!" in declaration), None)
        self.fake, self.differentiable, self.autocasts, self.aliases = fake, differentiable, autocasts, aliases or {}
        self.kernel = kernel or (lambda *arguments: getattr(_native, self.name)(*arguments))

    def __call__(self, *arguments: Any) -> Any:
        import tilewright._torch.entry as entry

        return entry.call(self, arguments)


class Check(NamedTuple):
    """One call for `tilewright check`. With no `slack`, the reference rounded once is the only right result."""

    label: str
    arguments: dict[str, Any]
    slack: float = 0.0


class Op(NamedTuple):
    """An entry of the registry."""

    function: Function
    reference: Function  # It is given those arguments of `function` that it names.
    checks: Callable[[], Iterable[Check]]
    operators: tuple[Operator, ...] = ()
    suites: Mapping[str, Suite] = {}
    outputs: tuple[str, ...] = ("out",)  # The reference returns these: results, then arguments that are updated.

    @property
    def name(self) -> str:
        return self.function.__name__
