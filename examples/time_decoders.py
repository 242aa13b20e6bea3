"""Times an image and a video decoder with random weights at two sizes, before and after `accelerate(fuse=True)`.

They have the shapes of FLUX's and of Wan 2.1's. It needs no network. On a GPU it gives peak memory, without weights.
The image decoder's attention is PyTorch's, and takes time with the square of the pixels, so the sizes are compared
without it. cuDNN is tuned for the first size only, since that takes over a minute for the second.
"""

import argparse
import copy
import statistics
import time

import diffusers
import torch

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sizes", nargs="*", type=int, default=[1024, 3264], help="of the square images")
parser.add_argument("--frames", nargs="*", type=int, default=[9, 93], help="of the videos: 4 n + 1")
parser.add_argument("--video-size", nargs=2, type=int, default=[480, 832], metavar=("HEIGHT", "WIDTH"))
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the script")
args = parser.parse_args()
on_gpu = args.device.startswith("cuda")


def image_model(attention):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    widths = [32] * 4 if args.tiny else [128, 256, 512, 512]
    return diffusers.AutoencoderKL(
        block_out_channels=widths, layers_per_block=2, latent_channels=16, mid_block_add_attention=attention, **blocks
    )


def measure(model, latents):
    """The median milliseconds after a first call, the peak megabytes, and the result."""
    times = []
    for _ in range(4):
        result = None
        if on_gpu:
            torch.cuda.synchronize(args.device)
            torch.cuda.reset_peak_memory_stats(args.device)
        held, start = torch.cuda.memory_allocated(args.device) if on_gpu else 0, time.perf_counter()
        result = model.decode(latents).sample
        if on_gpu:
            torch.cuda.synchronize(args.device)
        times.append(1e3 * (time.perf_counter() - start))
    peak = f"{(torch.cuda.max_memory_allocated(args.device) - held) / 1e6:.0f}" if on_gpu else "-"
    return statistics.median(times[1:]), peak, result.float()


@torch.no_grad()
def compare(name, stock, shapes):
    stock = stock.eval().to(args.device).type(getattr(torch, args.dtype))
    ours = tw.accelerate(copy.deepcopy(stock), verbose=False, fuse=True)
    for shape in shapes:
        torch.backends.cudnn.benchmark = shape == shapes[0]
        latents = torch.randn(1, 16, *shape).to(args.device, stock.dtype)
        (before, stock_peak, expected), (after, peak, result) = (measure(model, latents) for model in (stock, ours))
        size, per_pixel = "x".join(map(str, result.shape[2:])), 1e6 * after / result[0, 0].numel()
        difference = (result - expected).norm() / expected.norm()
        figures = f"{before:9.1f} {after:9.1f} {before / after:8.2f} {per_pixel:9.1f} {stock_peak:>9} {peak:>9}"
        print(f"{name:19} {size:12} {figures} {difference:10.1e}", flush=True)


torch.manual_seed(0)
print(f"{'decoder':19} pixels       stock, ms  ours, ms speed-up ns, pixel stock, MB  ours, MB difference")
images = [(size // 8,) * 2 for size in args.sizes]
compare("FLUX", image_model(attention=True), images[:1])
compare("FLUX, no attention", image_model(attention=False), images)
height, width = (extent // 8 for extent in args.video_size)
compare(
    "Wan",
    diffusers.AutoencoderKLWan(base_dim=8 if args.tiny else 96),
    [(n // 4 + 1, height, width) for n in args.frames],
)
