#!/usr/bin/env bash
# The CUDA tests and benchmarks, on one GPU. Install the `bench` extra first, and segment-anything-fast to time it too.
#
#     benchmarks/gpu.sh FRAME
#
# FRAME is an 8-bit RGB aerial image of about 2048 px a side, with no georeference.
set -euo pipefail
frame=${1:?give an aerial image}
here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
first=${CUDA_VISIBLE_DEVICES:-0}
export CUDA_VISIBLE_DEVICES=${first%%,*}

priorsam demo --out "$work/demo" --device cuda  # first, since it fails at once where there is no GPU
pytest "$here/../tests" -k cuda
python "$here/priors.py" "$frame" --peers --device cuda
priorsam priors build "$work/demo/town.toml" --out "$work/priors.zarr" --preset paper --model vit_h --device cuda
python "$here/network.py" "$work/demo/town.toml" "$work/priors.zarr" --rounds 20 --device cuda
priorsam train "$work/demo/town.toml" --priors "$work/priors.zarr" --out "$work/run" --recipe full --steps 20 --device cuda
python "$here/frame.py" "$work/run" "$frame" --device cuda
