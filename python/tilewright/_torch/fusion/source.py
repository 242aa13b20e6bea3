"""Reading a `forward` as text, and defining it anew. `ast.unparse` spells each statement one way, on one line."""

from __future__ import annotations
import __future__

import ast
import inspect
import linecache
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Rewritten(NamedTuple):
    forward: Callable[..., Any]
    parts: tuple[str, ...]  # These name the rewrites that were made.


def consecutive(*statements: str) -> str:
    """Matches these statements, one after another, outside any branch or loop."""
    return "^" + "".join(f"    {statement}\n" for statement in statements)


def definition_of(function: Any, package: str) -> Any:
    """The function's syntax tree, without its docstring. It is None unless the package has the source."""
    if not inspect.isfunction(function) or not function.__globals__.get("__name__", "").startswith(package):
        return None
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return None
    if ast.get_docstring(definition) is not None:
        del definition.body[0]
    return definition


def apply_rewrites(
    definition: Any, rewrites: Mapping[str, Callable[[str], str]], holds: Callable[[str], bool]
) -> tuple[str, tuple[str, ...]]:
    """The source after each rewrite in turn, and the names of those made. `holds` is asked about each that matches."""
    source, parts = ast.unparse(definition) + "\n", []
    for part, rewrite in rewrites.items():
        changed = rewrite(source)
        if changed != source and holds(part):
            source = changed
            parts.append(part)
    return source, tuple(parts)


def compiled(source: str, original: Any, new_keyword: str | None = None) -> Any:
    """Defines the function among the names of the original's module. Tracebacks show its new source."""
    definition: Any = ast.parse(source).body[0]
    if new_keyword is not None:
        definition.args.kwonlyargs.append(ast.arg(new_keyword))
        definition.args.kw_defaults.append(ast.Constant(None))
    source = ast.unparse(definition) + "\n"
    filename = f"<{original.__globals__['__name__']}.{original.__qualname__}, fused by tilewright>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    defined: dict[str, Any] = {}
    exec(compile(source, filename, "exec", __future__.annotations.compiler_flag), original.__globals__, defined)
    return defined[definition.name]
