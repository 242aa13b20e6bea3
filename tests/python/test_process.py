"""Faults that need a process of their own: its exit, an old driver, and a PyTorch without its private functions."""

import os
import shutil
import subprocess
import sys

import pytest

from tilewright import _native


def output_of(program, *arguments, **options):
    command = [sys.executable, "-c", program, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


DAEMONS = """
import atexit, os, sys, threading, warnings

@atexit.register
def use_a_daemon_after_tilewrights_own_handler():
    progress.clear()
    print(progress.wait(60))

import tilewright as tw
library, size = __import__(sys.argv[1]), int(sys.argv[2])
x, progress = library.ones((size, size), dtype=library.float32, device=sys.argv[3]), threading.Event()

def work(out):
    while True:
        tw.linear(x, x, out=out)
        progress.set()

for _ in range(3):
    threading.Thread(target=work, args=[x * 0], daemon=True).start()
progress.wait()
if sys.argv[1] == "numpy":  # A forked child must not wait for threads that only its parent has.
    warnings.simplefilter("ignore")
    if os.fork() == 0:
        atexit.unregister(use_a_daemon_after_tilewrights_own_handler)
    else:
        assert os.wait()[1] == 0
"""


@pytest.mark.parametrize("size", ["4", "400"])
def test_daemon_threads_in_numpy_calls_at_exit(size):
    assert output_of(DAEMONS, "numpy", size, "cpu") == "True\n"


def test_daemon_threads_in_pytorch_calls_at_exit(device):
    assert output_of(DAEMONS, "torch", "200", device) == "True\n"


WITHOUT_PRIVATE_FUNCTIONS = """
import numpy as np, torch, tilewright as tw
from torch.autograd import forward_ad

names = ["_is_any_autocast_enabled", "_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_is_tracing"]
removed = {name: getattr(torch._C, name) for name in names}
for name in names:
    delattr(torch._C, name)
del torch._C._dynamo.guards._empty_strided_cpu, forward_ad._current_level
assert tw.matmul(np.ones((2, 3), "f"), np.ones((3, 2), "f")).tolist() == [[3, 3]] * 2

# The binding has looked for them by now. This release of PyTorch needs them itself.
vars(torch._C).update(removed)
forward_ad._current_level = -1
x, w, states = torch.ones(2, 32), torch.ones(4, 32, requires_grad=True), torch.zeros(2, 32, 3)
tw.linear(x, w).sum().backward()
assert (w.grad == 2).all()
with torch.no_grad(), torch.profiler.profile() as profile:
    assert (tw.linear(x, w, out=torch.empty(2, 4)) == 32).all()
    assert (tw.linear(x.half(), tw.quantize_weight(w, "int8")) == 32).all()
    assert (tw.causal_conv1d_update(x, states, w.T) == 1).all() and (states[..., 2] == 1).all()
    with torch.autocast("cpu"):
        assert tw.linear(x, w).dtype == torch.bfloat16
assert tw.explain(tw.linear, x, w).algos
print(*sorted({event.name for event in profile.events() if event.name.startswith("tilewright")}))
"""


def test_missing_private_functions_mean_the_operators():
    operators = output_of(WITHOUT_PRIVATE_FUNCTIONS).split()
    assert operators == ["tilewright::causal_conv1d_update_", "tilewright::linear", "tilewright::packed_linear"]


OLD_DRIVER = "int cuDriverGetVersion(int* version) { *version = 11040; return 0; }"


@pytest.mark.skipif(all(backend[0] != "cuda" for backend in _native.backends()), reason="no CUDA back end")
@pytest.mark.skipif(shutil.which("cc") is None, reason="no C compiler")
def test_an_old_driver_is_named_beside_the_toolkit(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=OLD_DRIVER, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    output = output_of("from tilewright.cli import main; main(['info'])", env=environment)
    assert "no device: the driver supports CUDA 11.4 and Tilewright was built with CUDA 1" in output
