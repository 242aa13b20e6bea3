"""The HIP back end's own declarations of the runtime, against AMD's header, which Triton's wheel carries."""

import importlib.util
import pathlib
import shutil
import subprocess

import pytest

SOURCE = """
#include <hip/hip_runtime_api.h>
#include <type_traits>
#include "hip/api.hpp"
using namespace tilewright::hip;

// Two types are passed alike if they have one size, and both or neither is a pointer.
template <class A, class B>
constexpr bool alike = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == std::is_pointer_v<B>;
template <class A, class... As, class B, class... Bs>
constexpr bool same(A (*)(As...), B (*)(Bs...)) { return alike<A, B> && (alike<As, Bs> && ...); }
#define COMPARE(name, ...) static_assert(same(decltype(Api::name){}, decltype(&::name){}));
TW_FOR_EACH_HIP_FUNCTION(COMPARE)

#define MEMBER(ours, theirs) static_assert(offsetof(DeviceProperties, ours) == offsetof(hipDeviceProp_t, theirs) && \\
                                           sizeof(DeviceProperties::ours) == sizeof(hipDeviceProp_t::theirs));
MEMBER(name, name)
MEMBER(shared_bytes, sharedMemPerBlock)
MEMBER(compute_units, multiProcessorCount)
MEMBER(target, gcnArchName)
static_assert(sizeof(DeviceProperties) == sizeof(hipDeviceProp_tR0600));
static_assert(kSuccess == hipSuccess && kDeviceToHost == hipMemcpyDeviceToHost);
static_assert(kRelaxedCapture == hipStreamCaptureModeRelaxed);
"""


@pytest.mark.skipif(shutil.which("c++") is None, reason="no C++ compiler")
def test_declarations_are_those_of_amds_header():
    triton = importlib.util.find_spec("triton") or pytest.skip("Triton is not installed")
    folders = pathlib.Path(triton.origin).parent / "backends/amd/include", pathlib.Path(__file__).parents[2] / "src"
    options = ["-std=c++20", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", *(f"-I{folder}" for folder in folders)]
    finished = subprocess.run(["c++", *options, "-xc++", "-"], input=SOURCE, capture_output=True, text=True, timeout=60)
    assert finished.returncode == 0, finished.stderr
