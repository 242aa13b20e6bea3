"""Rewriting a block's `forward`. A statement is replaced only if it is exactly one that is known, and the rest stay.

So a model's attention, its cache and its signature remain those of the installed transformers, whatever they are.
The replacements call the methods of `blocks.Fused`.
"""

from __future__ import annotations

import functools
import inspect
import re
import textwrap
import types
from typing import Any

import torch

from tilewright import reference
from tilewright._torch.fusion.source import Rewritten, apply_rewrites, compiled, consecutive, definition_of

RESIDUAL = "added_residual"  # the keyword through which a branch is given what to add to its result


def _heads_of(result: str, letter: str) -> str:
    product = rf"self\.{letter}_proj\(hidden_states\)\.view\(hidden_shape\)"
    return rf"{result}_states = (?:self\.(\w+)\({product}\)|{product})\.transpose\(1, 2\)"


def _join_qkv(source: str) -> str:
    # The results become views of one tensor, which could not be viewed in other shapes or changed in place.
    if re.search(r"(query|key|value)_states(\.|\[| [-+*/]=)(?!shape|dtype|to\(|transpose\(\d, \d\)[,)\n])", source):
        return source
    if not re.search(consecutive(r"hidden_shape = \(\*input_shape, -1, self\.head_dim\)"), source, re.M):
        return source

    def joined(found: re.Match[str]) -> str:
        lines = ["query_states, key_states, value_states = self.project_heads(hidden_states, hidden_shape)"]
        for name, inner in zip(("query", "key", "value"), found.groups(), strict=True):
            if inner:
                lines.append(f"{name}_states = self.{inner}({name}_states.transpose(1, 2)).transpose(1, 2)")
        return "".join(f"    {line}\n" for line in lines)

    pattern = consecutive(_heads_of("query", "q"), _heads_of("key", "k"), _heads_of("value", "v"))
    return re.sub(pattern, joined, source, count=1, flags=re.M)


def _norm_of(name: str) -> str:
    transposed = rf"{name}_states\.transpose\(1, 2\)\)\.transpose\(1, 2"
    return rf"    {name}_states = self\.(?P<{name}>\w+)\((?:{name}_states|{transposed})\)\n"


def _fuse_rotary(source: str) -> str:
    """The stock statements stay, for the calls that the kernel does not take."""

    def fused(found: re.Match[str]) -> str:
        norms = f", self.{found['query']}, self.{found['key']}" if found["norms"] else ""
        stock = textwrap.indent((found["norms"] or "") + found["rotary"], "    ")
        call = f"rotated = self.rotate(query_states, key_states, cos, sin{norms})"
        lines = [call, "if rotated is not None:", "    query_states, key_states = rotated", "else:"]
        return (found["angles"] or "") + "".join(f"{found['indent']}{line}\n" for line in lines) + stock

    norms = rf"(?P<norms>{_norm_of('query')}{_norm_of('key')})?"
    angles = r"(?P<angles>    cos, sin = position_embeddings\n)?"
    rotary = r"query_states, key_states = apply_rotary_pos_emb\(query_states, key_states, cos, sin\)\n"
    return re.sub(rf"^{norms}{angles}(?P<rotary>(?P<indent> +){rotary})", fused, source, flags=re.M)


def _fuse_angles(source: str) -> str:
    """The stock statements stay here too. Versions of transformers differ in how they multiply."""
    frequencies, batch = r"(?P<frequencies>(?:self\.)?inv_freq)", r"\.expand\(position_ids\.shape\[0\], -1, 1\)"
    moved = rf"(?:{batch}\.to\(dtype=torch\.float, device=x\.device\)|\.float\(\){batch}\.to\(x\.device\))"
    by_product = (
        rf"inv_freq_expanded = {frequencies}\[None, :, None\]{moved}",
        r"position_ids_expanded = position_ids\[:, None, :\]\.float\(\)",
        r"device_type = x\.device\.type if .* else 'cpu'",
        r"with maybe_autocast\(device_type=device_type, enabled=False\):",
        r"    freqs = \(inv_freq_expanded(?:\.float\(\))? @ position_ids_expanded(?:\.float\(\))?\)\.transpose\(1, 2\)",
    )
    column = r"position_ids\[\.\.\., None\]\.float\(\)"
    by_broadcasting = (rf"freqs = {column} \* {frequencies}\.to\(device=x\.device, dtype=torch\.float\)",)
    rest = (
        r" *emb = torch\.cat\(\(freqs, freqs\), dim=-1\)",
        r" *cos = emb\.cos\(\) \* (?P<scaling>(?:self\.)?attention_scaling)",
        r" *sin = emb\.sin\(\) \* (?P=scaling)",
        r"return \(cos\.to\(dtype=x\.dtype\), sin\.to\(dtype=x\.dtype\)\)",
    )
    call = r"self.cos_and_sin(x, position_ids, \g<frequencies>, \g<scaling>)"
    for first in (by_product, by_broadcasting):
        source = re.sub(
            consecutive(*first, *rest), rf"    if (pair := {call}):\n        return pair\n\g<0>", source, flags=re.M
        )
    return source


def _join_gate_up(source: str) -> str:
    pattern = r"(?<=\()self\.act_fn\(self\.gate_proj\((\w+)\)\) \* self\.up_proj\(\1\)(?=\))"
    return re.sub(pattern, r"self.project_gated(\1)", source)


def _fuse_router(source: str) -> str:
    """The weights stay in fp32, and are not rounded to the logits' type."""
    divide = r"router_top_value /= router_top_value\.sum\(dim=-1, keepdim=True\)"
    pattern = consecutive(
        r"router_logits = F\.linear\(hidden_states, self\.weight\)",
        r"router_probs = torch\.nn\.functional\.softmax\(router_logits(?:, dtype=torch\.float|\.float\(\)), dim=-1\)",
        r"router_top_value, router_indices = torch\.topk\(router_probs, self\.top_k, dim=-1\)",
        rf"(?:if (self\.norm_topk_prob):\n        )?{divide}"
        r"(?:\n    router_top_value = router_top_value\.to\(router_logits\.dtype\))?",
        r"router_scores = router_top_value",
        r"return \(router_logits, router_scores, router_indices\)",
    )
    return re.sub(
        pattern, lambda found: f"    return self.route(hidden_states, {found[1] or True})\n", source, flags=re.M
    )


def _add_to_result(source: str) -> str:
    """Lets the last product add a residual. Each pattern's last statement is the function's only way out."""
    if len(re.findall(r"^ +return\b", source, re.M)) != 1:
        return source
    product = r"(?P<layer>self\.(?:o_proj|down_proj))\((?P<x>\w+|self\.project_gated\(\w+\))\)"
    experts = r"(?P<layer>self\.experts)\((?P<x>\w+, \w+, \w+)\)"
    reshape = r"\.reshape\(batch_size, sequence_length, hidden_dim\)"
    for method, pattern in (
        ("project_onto", consecutive(rf"(?P<y>\w+) = {product}", r"return (?:(?P=y)|\((?P=y), (?!(?P=y)\))\w+\))")),
        ("project_onto", consecutive(f"return {product}")),
        ("mix_onto", consecutive(rf"(?P<y>\w+) = {experts}", f"return (?P=y){reshape}")),
        ("mix_onto", consecutive(rf"(?P<y>\w+) = {experts}{reshape}", "return (?P=y)")),
        ("mix_onto", consecutive(rf"(?P<y>\w+) = {experts}", f"(?P=y) = (?P=y){reshape}", "return (?P=y)")),
    ):
        if found := re.search(pattern, source, re.M):
            call = f"self.{method}({RESIDUAL}, {found['layer']}, {found['x']})"
            return source[: found.start("layer")] + call + source[found.end("x") + 1 :]
    return source


def _add_to_branches(source: str) -> str:
    branch = r"(hidden_states(?:, _)?) = (self\.(?:self_attn|mlp))\(([^()\n]*)\)"
    pattern = consecutive(branch, r"hidden_states = residual \+ hidden_states")
    return re.sub(pattern, r"    \1 = self.add_branch(residual, \2, \3)\n", source, flags=re.M)


_REWRITES = {
    "q, k and v": _join_qkv,
    "rotary": _fuse_rotary,
    "cos and sin": _fuse_angles,
    "gate and up": _join_gate_up,
    "router": _fuse_router,
    "residual": _add_to_result,
    "branches": _add_to_branches,
}


def _rotates_halves(function: Any) -> bool:
    """Models have functions of this name that pair other columns, or turn the other way."""
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 3, 5, 12), (2, 1, 5, 12), (2, 5, 12), (2, 5, 12)
    q, k, cos, sin = (torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in shapes)
    try:
        pairs = zip(function(q, k, cos, sin), reference.rotary_embedding(q, k, cos, sin), strict=True)
        return all(found.shape == right.shape and torch.allclose(found, right, atol=1e-5) for found, right in pairs)
    except (RuntimeError, TypeError, ValueError):
        return False


def _wrappers_of(function: Any) -> int:
    return 1 + _wrappers_of(function.__wrapped__) if hasattr(function, "__wrapped__") else 0


def _is_wrapper(function: Any, package: str, name: str) -> bool:
    """A wrapper takes the names of what it wraps, so only its code and its globals tell whose it is."""
    if not inspect.isfunction(function) or not hasattr(function, "__wrapped__"):
        return False
    return (function.__globals__.get("__name__", "").partition(".")[0], function.__code__.co_name) == (package, name)


def _around(inner: Any, wrapper: Any) -> Any:
    """A copy of the wrapper that calls `inner` in place of the function that it wraps."""
    cells = [
        types.CellType(inner) if cell.cell_contents is wrapper.__wrapped__ else cell for cell in wrapper.__closure__
    ]
    return functools.wraps(inner)(types.FunctionType(wrapper.__code__, wrapper.__globals__, closure=tuple(cells)))


@functools.cache
def rewritten(forward: Any) -> Rewritten | None:
    """It is None if the function is not transformers' own, or has no statement that is known."""
    # A decoder layer's base class gives each subclass this wrapper, and so will give it to ours.
    if _is_wrapper(forward, "transformers", "forward_with_checkpointing"):
        return rewritten(forward.__wrapped__)
    # Where the kernels package is installed, transformers has it wrap each attention.
    if _is_wrapper(forward, "kernels", "new_forward"):
        inner = rewritten(forward.__wrapped__)
        return inner and inner._replace(forward=_around(inner.forward, forward))
    plain = inspect.unwrap(forward)
    definition = definition_of(plain, "transformers.models.")
    if definition is None or plain.__closure__:
        return None
    rotate = plain.__globals__.get("apply_rotary_pos_emb")
    source, parts = apply_rewrites(definition, _REWRITES, lambda part: part != "rotary" or _rotates_halves(rotate))
    if not parts:
        return None
    fused = compiled(source, plain, RESIDUAL if "residual" in parts else None)
    # A wrapper that the source does not show is another library's, and would be lost.
    return Rewritten(fused, parts) if _wrappers_of(fused) == _wrappers_of(forward) else None
