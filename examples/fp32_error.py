"""Prints the error of full-precision fp32 products against float64, beside PyTorch's own, on easy and hard inputs.

An error is the root mean square over the outputs, each relative to the sum of its terms' magnitudes.
"""

import argparse

import torch
import torch.nn.functional as F

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--size", type=int, default=1024, help="M and N")
parser.add_argument("--depths", type=int, nargs="+", default=[64, 4096], help="K")
args = parser.parse_args()


def wide(*shape):
    return torch.randn(shape) * 2.0 ** torch.randint(-40, 41, shape)


def inputs(*shape):
    alternating = 1000 * (-1) ** torch.arange(shape[1])
    return {
        "normal": (torch.randn(shape), torch.randn(shape)),
        "positive": (torch.rand(shape), torch.rand(shape)),
        "wide": (wide(*shape), wide(*shape)),
        "cancelling": (torch.randn(shape) + alternating, 1 + torch.randn(shape) / 1000),
    }


with torch.device(args.device):
    torch.manual_seed(0)
    print("inputs          K  Tilewright   PyTorch")
    for depth in args.depths:
        for name, (x, w) in inputs(args.size, depth).items():
            exact, size = x.double() @ w.double().T, x.double().abs() @ w.double().abs().T
            ours, theirs = (((y - exact) / size).square().mean().sqrt() for y in (tw.linear(x, w), F.linear(x, w)))
            print(f"{name:10} {depth:6} {ours:11.1e} {theirs:9.1e}")
