"""Rewriting the blocks of diffusers' autoencoders. A statement is replaced only if it is exactly one that is known.

The replacements call the methods of `decoders.Fused`. Where such a method may give None, the stock statements stay.
"""

from __future__ import annotations

import ast
import copy
import functools
import re
import textwrap
from typing import Any

from torch import nn

from tilewright._torch.fusion.source import Rewritten, apply_rewrites, compiled, consecutive, definition_of

CACHED_FRAMES = 2
_PACKAGE = "diffusers.models."
_ACTIVATION = r"self\.(?:nonlinearity|conv_act)"


def _exactly(*statements: str) -> str:
    return consecutive(*map(re.escape, statements))


def _body_of(function: Any) -> str | None:
    definition = definition_of(function, _PACKAGE)
    return definition and "".join(textwrap.indent(ast.unparse(each), "    ") + "\n" for each in definition.body)


def _append_to_branches(statements: list[Any], last: ast.stmt) -> None:
    if statements and isinstance(statements[-1], ast.If):
        _append_to_branches(statements[-1].body, last)
        _append_to_branches(statements[-1].orelse, last)
    else:
        statements.append(copy.copy(last))


def _move_activations_into_branches(definition: Any) -> None:
    """An activation that follows an `if` then stands right after the norm that ends each of its branches."""
    statements: list[ast.stmt] = []
    for statement in definition.body:
        if re.fullmatch(rf"(\w+) = {_ACTIVATION}\(\1\)", ast.unparse(statement)):
            _append_to_branches(statements, statement)
        else:
            statements.append(statement)
    definition.body = statements


def _fuse_frame_cache(source: str) -> str:
    def fused(found: re.Match[str]) -> str:
        before = found["before"] or ""
        steps = re.findall(r"self\.\w+", before)
        arguments = ", ".join([found["conv"], "x", "feat_cache", "feat_idx", *steps])
        stock = textwrap.indent(before + found["cached"], "    ")
        if found["after"]:
            call = f"self.convolve_frames({arguments}, residual=h)"
            return f"    if (result := {call}) is not None:\n        return result\n{found[0]}"
        return (
            f"    if (result := self.convolve_frames({arguments})) is not None:\n        x = result\n    else:\n{stock}"
        )

    before = consecutive(r"x = self\.norm\w*\(x\)", rf"x = {_ACTIVATION}\(x\)") + r"(?:    x = self\.dropout\(x\)\n)?"
    last_frame = "feat_cache[idx][:, :, -1, :, :].unsqueeze(2).to(cache_x.device)"
    cached = (
        _exactly("if feat_cache is not None:", "    idx = feat_idx[0]")
        + consecutive(r"    cache_x = x\[:, :, -(?:CACHE_T|min\(CACHE_T, x\.shape\[2\]\)):, :, :\]\.clone\(\)")
        + _exactly(
            "    if cache_x.shape[2] < 2 and feat_cache[idx] is not None:",
            f"        cache_x = torch.cat([{last_frame}, cache_x], dim=2)",
        )
        + consecutive(r"    x = (?P<conv>self\.\w+)\(x, feat_cache\[idx\]\)")
        + _exactly("    feat_cache[idx] = cache_x", "    feat_idx[0] += 1", "else:")
        + consecutive(r"    x = (?P=conv)\(x\)")
    )
    pattern = rf"(?P<before>{before})?(?P<cached>{cached})(?P<after>    return x \+ h\n)?"
    return re.sub(pattern, fused, source, flags=re.M)


def _fuse_activation(source: str) -> str:
    pattern = rf"^( +)(\w+) = (self\.\w*norm\w*)\(\2\)\n\1\2 = ({_ACTIVATION})\(\2\)$"
    return re.sub(pattern, r"\1\2 = self.activate_norm(\3, \4, \2)", source, flags=re.M)


def _fuse_statistics(source: str) -> str:
    """Without a time embedding, nothing comes between a block's first convolution and its second norm."""
    nested = r"(?:        [^\n]*\n)*"
    normalize = "    hidden_states = self.activate_norm(self.norm2, self.nonlinearity, hidden_states)"
    pattern = (
        _exactly("hidden_states = self.conv1(hidden_states)", "if self.time_emb_proj is not None:")
        + nested
        + _exactly("if self.time_embedding_norm == 'default':", "    if temb is not None:")
        + _exactly("        hidden_states = hidden_states + temb", normalize)
        + _exactly("elif self.time_embedding_norm == 'scale_shift':")
        + nested
        + _exactly("else:", normalize)
        + "(?!        )"
    )
    fused = """\
    is_untimed = temb is None and self.time_emb_proj is None and self.time_embedding_norm != 'scale_shift'
    steps = (self.conv1, self.norm2, self.nonlinearity)
    if is_untimed and (result := self.convolve_and_normalize(*steps, hidden_states)) is not None:
        hidden_states = result
    else:
"""
    return re.sub(pattern, lambda found: fused + textwrap.indent(found[0], "    "), source, flags=re.M)


def _fuse_residual(source: str) -> str:
    """The shortcut's input is made contiguous only for the sake of distributed training."""
    in_training = _exactly("    if self.training:", "        input_tensor = input_tensor.contiguous()")
    pattern = (
        _exactly("hidden_states = self.conv2(hidden_states)", "if self.conv_shortcut is not None:")
        + f"(?:{in_training})?"
        + consecutive(r"    input_tensor = self\.conv_shortcut\(input_tensor(?:\.contiguous\(\))?\)")
        + _exactly("output_tensor = (input_tensor + hidden_states) / self.output_scale_factor")
    )
    fused = """\
    if self.conv_shortcut is not None:
        input_tensor = self.conv_shortcut(input_tensor)
    output_tensor = self.convolve_onto(input_tensor, self.conv2, hidden_states)
    if self.output_scale_factor != 1:
        output_tensor = output_tensor / self.output_scale_factor
"""
    return re.sub(pattern, fused, source, flags=re.M)


def _fuse_upsampling(source: str) -> str:
    """Statements that only make the input contiguous may stand among those that matter."""
    only_order = r"(?:^ +(?:if [^\n]*:|scale_factor = [^\n]*|hidden_states = hidden_states\.contiguous\(\))\n)*?"
    pattern = (
        rf"(?:^    if [^\n]*:\n{_exactly('    hidden_states = hidden_states.contiguous()')})?"
        + _exactly("if self.interpolate:")
        + only_order
        + _exactly(
            "    if output_size is None:",
            "        hidden_states = F.interpolate(hidden_states, scale_factor=2.0, mode='nearest')",
            "    else:",
            "        hidden_states = F.interpolate(hidden_states, size=output_size, mode='nearest')",
            "if self.use_conv:",
            "    if self.name == 'conv':",
            "        hidden_states = self.conv(hidden_states)",
            "    else:",
            "        hidden_states = self.Conv2d_0(hidden_states)",
            "return hidden_states",
        )
    )
    shortcut = """\
    if self.interpolate and self.use_conv and output_size is None and self.name == 'conv':
        if (result := self.convolve_upsampled(self.conv, hidden_states)) is not None:
            return result
"""
    source = re.sub(pattern, shortcut + r"\g<0>", source, flags=re.M)
    return re.sub(
        _exactly("x = self.resample(x)"), "    x = self.resample_frames(self.resample, x)\n", source, flags=re.M
    )


def _interleave_frames(source: str) -> str:
    """One copy that keeps the channels last takes the place of one that puts them first."""
    statements = (
        "x = x.reshape(b, 2, c, t, h, w)",
        "x = torch.stack((x[:, 0, :, :, :, :], x[:, 1, :, :, :, :]), 3)",
        "x = x.reshape(b, c, t * 2, h, w)",
    )
    pattern = r"^( +)" + r"\n\1".join(map(re.escape, statements)) + "$"
    fused = r"\1x = x.unflatten(1, (2, c)).permute(0, 3, 1, 4, 5, 2).reshape(b, t * 2, h, w, c).movedim(-1, 1)"
    return re.sub(pattern, fused, source, flags=re.M)


_REWRITES = {
    "frame cache": _fuse_frame_cache,
    "activations": _fuse_activation,
    "statistics": _fuse_statistics,
    "residual": _fuse_residual,
    "upsampling": _fuse_upsampling,
    "frames": _interleave_frames,
}


@functools.cache
def rewritten(forward: Any, is_outermost: bool) -> Rewritten | None:
    """It is None if the function is not diffusers' own, or has no statement that is known."""
    definition = definition_of(forward, _PACKAGE)
    if definition is None or forward.__closure__ or hasattr(forward, "__wrapped__"):
        return None
    _move_activations_into_branches(definition)
    cached = forward.__globals__.get("CACHE_T")
    source, parts = apply_rewrites(definition, _REWRITES, lambda part: part != "frame cache" or cached == CACHED_FRAMES)
    if is_outermost:
        # Callers view the result, so it must leave in the stock order.
        source, exits = re.subn(r"^    return (\w+)\n\Z", r"    return \1.contiguous()\n", source, flags=re.M)
        if exits != len(re.findall(r"^ +return\b", source, re.M)):
            return None
    return Rewritten(compiled(source, forward), parts) if parts else None


@functools.cache
def pads_causally(forward: Any) -> bool:
    """Whether a convolution joins its cached frames to x, and pads what they leave of its `_padding`."""
    pattern = _exactly(
        "padding = list(self._padding)",
        "if cache_x is not None and self._padding[4] > 0:",
        "    cache_x = cache_x.to(x.device)",
        "    x = torch.cat([cache_x, x], dim=2)",
        "    padding[4] -= cache_x.shape[2]",
        "x = F.pad(x, padding)",
        "return super().forward(x)",
    )
    return re.fullmatch(pattern, _body_of(forward) or "", re.M) is not None


@functools.cache
def only_interpolates(forward: Any) -> bool:
    return forward is nn.Upsample.forward or _body_of(forward) == "    return super().forward(x.float()).type_as(x)\n"
