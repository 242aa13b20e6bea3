"""Stand-ins for other packages."""

from __future__ import annotations

import importlib
import sys
import warnings

_PACKAGE = "causal_conv1d"
_SUBMODULES = ("", ".causal_conv1d_interface", ".causal_conv1d_varlen", ".cpp_functions")


def _modules_that_chose_already() -> list[str]:
    """Model code binds this name as it is imported: to the real package's function, to a fallback, or to None."""
    found = []
    for name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if "causal_conv1d_fn" in names and name.partition(".")[0] != _PACKAGE:
            origin = getattr(names["causal_conv1d_fn"], "__module__", None) or ""
            found += [] if origin.startswith(__name__) else [name]
    return found


def install() -> None:
    """Makes `import causal_conv1d` give `tilewright.compat.causal_conv1d`. Call it before importing a model's code."""
    installed = getattr(sys.modules.get(_PACKAGE), "__name__", "").startswith(__name__)
    if not installed and (late := _modules_that_chose_already()):
        warnings.warn(
            f"install() came after the import of {', '.join(late)}, which will not use Tilewright's causal_conv1d: "
            "call it before that import",
            stacklevel=2,
        )
    for submodule in _SUBMODULES:
        sys.modules[_PACKAGE + submodule] = importlib.import_module(f"{__name__}.{_PACKAGE}{submodule}")


def __getattr__(name: str) -> object:
    if name != _PACKAGE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")  # on demand, because it imports PyTorch
