#!/usr/bin/env bash
# Sets up, builds, and runs the C++ and Python tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

scripts/build.sh
source build/env.sh
jobs=$(getconf _NPROCESSORS_ONLN)
ctest --test-dir build/cmake --parallel "$jobs" --output-on-failure
exec "$python" -m pytest --quiet --dist worksteal --numprocesses "$((jobs < 12 ? jobs : 12))" "$@"
