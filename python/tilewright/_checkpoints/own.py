"""Tilewright's own checkpoints, and what can be read of any checkpoint with no config."""

from __future__ import annotations

from tilewright._checkpoints import compressed_tensors, fp8, scales
from tilewright._checkpoints.dialect import Config, Dialect, Layer, Scheme, Stored, Tensors, own_scheme
from tilewright._formats import FORMATS

METHOD = "tilewright"


class Own(Dialect):
    method = METHOD
    schemes = tuple(own_scheme(name) for name, format in FORMATS.items() if name == format.codes)

    def __init__(self, config: Config) -> None:
        self.blocks = [scales.BLOCK]


class Unstated(Dialect):
    """These are the schemes that names and types show for certain."""

    schemes = (
        *Own.schemes,
        fp8.INVERSE_NAMED,
        compressed_tensors.NVFP4,
        own_scheme("fp8").but(data=Stored("weight", ("float8_e4m3fnuz",))),  # Packing says what is wrong with the type.
        own_scheme("mxfp4").but(scale=Stored("weight_scale", ("float8_e8m0fnu",))),
    )

    def _refusal(self, name: str, found: str) -> str:
        return (
            f"tensors has no {', '.join(scheme.format for scheme in Own.schemes)} weight under prefix {name!r}, or has "
            f"more tensors there that could change what it means; found {found}. Other schemes need config"
        )

    def layer(self, stem: str, scheme: Scheme, tensors: Tensors) -> Layer:
        layer = super().layer(stem, scheme, tensors)
        return compressed_tensors.with_global_scale_inverted(layer) if scheme is compressed_tensors.NVFP4 else layer
