"""Encodes an image, decodes it before and after `accelerate(fuse=True)`, and draws where the decoder's time goes."""

import argparse
import collections
import time

import diffusers
import numpy
import torch
from diffusers.image_processor import VaeImageProcessor
from matplotlib.figure import Figure
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw

# An operation belongs to the first part that has a word of its name.
PARTS = {
    "convolutions": ["conv"],
    "norms": ["norm"],
    "activations": ["silu"],
    "upsampling": ["upsample"],
    "attention": ["attention", "linear", "mm"],
    "sums and copies": [""],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", help="by default, a drawing of rings")
parser.add_argument("--model", default="stabilityai/sd-vae-ft-mse", help="an AutoencoderKL, by folder or hub name")
parser.add_argument("--size", type=int, default=1024 if torch.cuda.is_available() else 256)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--plot", default="decode_image.png")
args = parser.parse_args()


def now():
    if args.device.startswith("cuda"):
        torch.cuda.synchronize(args.device)
    return time.perf_counter()


class Stopwatch(TorchDispatchMode):
    """Waits for each operation, so on a GPU the parts add up to more than the whole."""

    def __init__(self):
        super().__init__()
        self.milliseconds = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        part = next(part for part, words in PARTS.items() if any(word in function.name() for word in words))
        start = now()
        result = function(*args, **kwargs or {})
        self.milliseconds[part] += 0 if function.is_view else 1e3 * (now() - start)
        return result


def decode(name):
    vae.decode(latents)
    start = now()
    image = vae.decode(latents).sample
    print(f"{name:10} {1e3 * (now() - start):9.1f} ms")
    with Stopwatch() as stopwatch:
        vae.decode(latents)
    return image.float().cpu(), stopwatch.milliseconds


if args.image:
    pixels = VaeImageProcessor().preprocess(diffusers.utils.load_image(args.image), args.size, args.size)
else:
    places = torch.linspace(-1, 1, args.size)
    pixels = torch.cos(torch.tensor([9.0, 14, 19]).view(1, 3, 1, 1) * torch.hypot(places, places[:, None]))

dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
vae = diffusers.AutoencoderKL.from_pretrained(args.model, dtype=dtype).to(args.device)
with torch.no_grad():
    latents = vae.encode(pixels.to(args.device, dtype)).latent_dist.mean
    expected, before = decode("PyTorch")
    tw.accelerate(vae, fuse=True)
    image, after = decode("Tilewright")
print(f"relative difference {(image - expected).norm() / expected.norm():.1e}")

figure = Figure(figsize=(11, 3.2), layout="constrained")
picture, bars = figure.subplots(1, 2, width_ratios=(1, 3))
picture.imshow((image[0].permute(1, 2, 0) / 2 + 0.5).clamp(0, 1).numpy())
picture.axis("off")
ends = numpy.zeros(2)
for part in PARTS:
    widths = numpy.array([after[part], before[part]])
    bars.barh(["Tilewright", "PyTorch"], widths, left=ends, label=part)
    ends = ends + widths
bars.set(xlabel=f"milliseconds for {args.size} x {args.size} pixels, on {args.device}")
figure.legend(loc="outside right center")
figure.savefig(args.plot, dpi=130)
