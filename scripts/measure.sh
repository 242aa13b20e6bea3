#!/usr/bin/env bash
# Takes every GPU figure of the docs into a folder: measure.sh FOLDER [PART...]
# It needs the installed package, transformers and diffusers. The chart of the suites is docs/h100.png.
set -euo pipefail
out=$1
examples=$(dirname "${BASH_SOURCE[0]}")/../examples
mkdir -p "$out"

suites() { python3 -m tilewright bench --json "$out/suites.json" --plot "$out/suites.png"; }
cliffs() { python3 -m tilewright bench --cliffs --seed 500; }
models() { python3 "$examples/time_models.py"; }
decoders() { python3 "$examples/time_decoders.py"; }
experts() { python3 "$examples/time_experts.py"; }
fp32() { python3 "$examples/fp32_error.py"; }
host() {
  local setup="import torch, tilewright as tw; x, w = torch.ones(260, 256).cuda().bfloat16().split([4, 256])"
  for function in tw.linear torch.nn.functional.linear; do
    python3 -m timeit -n 400 -r 7 -s "$setup" "$function(x, w)"
  done
}

parts=("${@:2}")
[ $# -gt 1 ] || parts=(suites cliffs models decoders experts fp32 host)
for part in "${parts[@]}"; do "$part" | tee "$out/$part.txt"; done
