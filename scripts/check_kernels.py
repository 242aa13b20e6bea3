"""Reads ptxas's reports in the log of a build with TILEWRIGHT_KERNEL_REPORT=ON: check_kernels.py LOG

A tuned kernel may not spill, use local memory or have its wgmma serialised. Other kernels' spills are only listed,
and so are those on cards after Hopper, for which nothing was tuned.
"""

import pathlib
import re
import sys

TUNED = re.compile("sm90|pingpong|conv1d_fwd_channel|conv1d18Stream|_one_pass|top_k_ranks")
LAST_TUNED_CARD = 90
PROPERTIES = re.compile(
    r"for 'sm_(\d+)a?'\n.*Function properties for (\S+)\s+"
    r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)


def main(log: str) -> int:
    text = pathlib.Path(log).read_text(errors="replace")
    kernels = PROPERTIES.findall(text)
    faults = [line.strip() for line in text.splitlines() if "wgmma" in line and "serialized" in line]
    for card, name, stack, stores, loads in kernels:
        if int(stack) or int(stores) or int(loads):
            line = f"{name} on sm_{card}: {stack} bytes of local memory, {stores} bytes spilled"
            if TUNED.search(name) and int(card) <= LAST_TUNED_CARD:
                faults.append(line)
            else:
                print("note:", line)
    if not kernels:
        faults.append("the log holds no ptxas report")
    print(*faults, f"{len(kernels)} kernels, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
