#!/usr/bin/env bash
# Runs every linter. It needs clang-format-22, clang-tidy-22, and the tree that scripts/build.sh leaves.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
source build/env.sh

git ls-files '*.cpp' '*.hpp' '*.cu' '*.cuh' '*.hip' '*.metal' '*.mm' | xargs clang-format-22 --dry-run --Werror
"$python" -m ruff format --check --quiet
"$python" -m ruff check --quiet
"$python" -m mypy
git ls-files include src python tests examples scripts 'tuning/*.py' 'tuning/*pp' | xargs wc -l |
  awk '$1 > 500 && $2 != "total" { print $2 " is over 500 lines"; failed = 1 } END { exit failed }'
"$python" scripts/tidy.py build/cmake/compile_commands.json
git ls-files '*.hip' | xargs -P 2 -I {} clang-tidy-22 --quiet {} -- -x hip --cuda-host-only -nogpuinc -nogpulib \
  -std=c++20 -include stdlib.h -Iinclude -Isrc
