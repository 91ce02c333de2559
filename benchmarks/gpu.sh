#!/usr/bin/env bash
# The CUDA tests and benchmarks, on one GPU and with no network. Install the `bench` extra first, and
# segment-anything-fast to time it too.
#
#     benchmarks/gpu.sh KIT/IMAGE.jpg [tiny]
#
# kit.py makes the kit, on any machine with a network. `tiny` only checks that all of this runs, on any device.
set -euo pipefail
image=${1:?give an image from a kit}
here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
first=${CUDA_VISIBLE_DEVICES:-0}
export CUDA_VISIBLE_DEVICES=${first%%,*} HF_HUB_OFFLINE=1

if [[ ${2:-} == tiny ]]; then
    tile=(--points-per-side 2) frame=(--points-per-side 2 --frames 1 --side 512)
    network=(--backbone test_resnet --batch-size 2 --rounds 1)
else
    python "$here/kit.py" "$image" --out "$work/vit_b.pth" --model vit_b
    VIT_B_CHECKPOINT=$work/vit_b.pth python -m pytest "$here"/../tests/{pipeline/sam,model/training/test_training.py} -k cuda
    tile=(--peers --compile) frame=() network=(--rounds 20)
fi
python "$here/kit.py" "$image" --out "$work/sam.pth"
python "$here/priors.py" "$image" --model vit_h --checkpoint "$work/sam.pth" "${tile[@]}"
python "$here/frame.py" "$image" "$work/sam.pth" "$work" "${frame[@]}"
python "$here/network.py" "$work/m.toml" "$work/priors.zarr" "${network[@]}"
