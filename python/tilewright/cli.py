"""The `tilewright` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import pathlib
import sys
from collections.abc import Sequence

from tilewright import _native
from tilewright._frameworks import exports_mps


def _devices() -> list[str]:
    """By PyTorch's names, the best first."""
    found = [device[0] for _, _, devices in reversed(_native.backends()) for device in devices]
    return list(dict.fromkeys(name.replace("hip", "cuda").replace("metal", "mps") for name in found))


def _import_pytorch_for_rocm() -> None:
    """It brings its own HIP runtime, which may be the machine's only one."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        if "rocm" in importlib.metadata.version("torch"):
            importlib.import_module("torch")


def _info() -> int:
    _import_pytorch_for_rocm()
    print(f"Tilewright {_native.version}")
    for backend, routes, devices in _native.backends():
        print(f"{backend} back end, routes: {', '.join(routes)}")
        for device, name, architecture, processors in devices:
            facts = f"architecture {architecture}, {processors} processors" if architecture else f"{processors} threads"
            print(f"  {device}: {name}, {facts}")
        if not devices:
            reason = _native.why_no_devices(backend)
            print(f"  no device: {reason}" if reason else "  no device")
    print(f"An operation runs on its tensors' device. check and bench use {_devices()[0]}.")
    return 0


def _shape(text: str) -> tuple[int, ...]:
    parts = text.replace("x", ",").split(",")
    if not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive integers, such as 16,4096,4096")
    return tuple(map(int, parts))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _new_file(text: str) -> pathlib.Path:
    path = pathlib.Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file name in an existing folder")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tilewright", description="Inference kernels for any shape or stride.")
    parser.add_argument("--version", action="version", version=_native.version)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="list the back ends and their devices")
    check = commands.add_parser("check", help="run every operation and every algo against the reference")
    bench = commands.add_parser("bench", help="check and time operations beside their peers")
    for command in (check, bench):
        command.add_argument("--device", help="cpu, mps, cuda or cuda:N (check: all of them; bench: the best)")
    bench.add_argument("suites", nargs="*", metavar="SUITE", help="by default all, or dense with --shape")
    bench.add_argument("--list", action="store_true", help="list the suites, and what --shape means in each")
    bench.add_argument("--shape", type=_shape, action="append", help="replaces the suites' shapes; may be repeated")
    bench.add_argument(
        "--cliffs", type=_count, nargs="?", const=1000, metavar="COUNT", help="time random problems, by default 1000"
    )
    bench.add_argument("--seed", type=int, help="which problems --cliffs draws; by default 0")
    bench.add_argument("--json", type=_new_file, metavar="FILE", help="write the results")
    bench.add_argument("--plot", type=_new_file, metavar="FILE", help="draw the results, as .png, .svg or .pdf")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a result was wrong, and 130 if it was interrupted. Bad usage exits with 2."""
    try:
        return _run(argv)
    except KeyboardInterrupt:
        print("tilewright: interrupted", file=sys.stderr)
        return 130


def _run(argv: Sequence[str] | None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command == "info":
        return _info()
    for package in ["torch", "tqdm", *(["matplotlib"] if getattr(args, "plot", None) else [])]:
        if importlib.util.find_spec(package) is None:
            parser.error(f"{args.command} needs {package}: install it, or Tilewright's extra 'bench'")

    import torch

    kinds = {
        "cpu": True,
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available() and exports_mps(torch),
    }
    usable = [device for device in _devices() if kinds[device.partition(":")[0]]]
    if args.device is not None:
        chosen = [device for device in usable if device in (args.device, f"{args.device}:0")]
        usable = chosen or parser.error(f"no device {args.device!r}: Tilewright and PyTorch both see {usable}")
    if args.command == "check":
        from tilewright._check import check

        return check(usable)

    from tilewright._bench import cliffs, report, suites

    if args.list:
        for name, suite in suites.SUITES.items():
            print(f"{name:{max(map(len, suites.SUITES))}} {suite.fields:28} {suite.about}")
        return 0
    if args.plot and args.plot.suffix not in (".png", ".svg", ".pdf"):
        parser.error(f"--plot is {args.plot} but must end in .png, .svg or .pdf")
    if args.cliffs:
        if args.suites or args.shape:
            parser.error("--cliffs draws its own problems, so it takes no suite and no --shape")
        return cliffs.find(args.cliffs, args.seed or 0, usable[0], args.json, args.plot)
    if args.seed is not None:
        parser.error("--seed needs --cliffs")
    try:
        work = suites.select(args.suites, args.shape, on_gpu=usable[0] != "cpu")
    except ValueError as error:
        parser.error(str(error))
    return report.bench(work, usable[0], args.json, args.plot)
