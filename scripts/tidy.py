"""Runs clang-tidy on each of the project's sources in a compilation database: tidy.py DATABASE [PATH_PART ...]"""

import concurrent.futures
import json
import os
import pathlib
import shlex
import shutil
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parent.parent


def flags_of(entry: dict[str, str]) -> list[str]:
    """Keeps only include paths and macros, because clang does not know nvcc's other options."""
    words = shlex.split(entry["command"])
    flags = ["-std=c++20", "-Wno-unknown-pragmas"]
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word.startswith(("-I", "-D")):
            flags.append(word)
        elif word.startswith("-isystem"):
            flags += ["-isystem", word.removeprefix("-isystem").lstrip("=") or following]
    flags += [f"-I{ROOT / 'include'}", f"-I{ROOT / 'src'}"]  # A test's stand-ins for headers must come first.
    if entry["file"].endswith(".cu"):
        toolkit = pathlib.Path(shutil.which("nvcc") or "nvcc").resolve().parent.parent
        flags += ["-x", "cuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-Wno-unknown-cuda-version"]
        flags += ["-isystem", str(toolkit / "include" / "cccl")]
    return flags


def findings_in(entry: dict[str, str]) -> str:
    command = ["clang-tidy-22", "--quiet", entry["file"], "--", *flags_of(entry)]
    finished = subprocess.run(command, capture_output=True, text=True, cwd=entry["directory"])
    return finished.stdout + finished.stderr if finished.returncode else ""


def main(database: str, *parts: str) -> int:
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    wanted = {str(ROOT / name) for name in tracked if not parts or any(part in name for part in parts)}
    entries = {entry["file"]: entry for entry in json.loads(pathlib.Path(database).read_text())}
    for source in map(
        str, [*ROOT.glob("examples/*.cpp"), *ROOT.glob("tuning/**/*.cpp"), *ROOT.glob("examples/*.cu")]
    ):  # built apart
        entries[source] = {"file": source, "command": "c++", "directory": str(ROOT)}
    chosen = [entry for file, entry in entries.items() if file in wanted]
    failures = 0
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for findings in filter(None, pool.map(findings_in, chosen)):
            print(findings, flush=True)
            failures += 1
    print(f"clang-tidy: {failures} of {len(chosen)} files have findings")
    return 1 if failures or not chosen else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
