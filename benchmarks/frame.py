"""Time `predict` on one frame: with SAM, with stored priors, and with none.

python benchmarks/frame.py RUN FRAME [--device auto]
"""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from torch.profiler import ProfilerActivity, profile

from priorsam.model.inference.predict import predict
from priorsam.model.inference.predictor import MapOptions, Predictor
from priorsam.model.run import Run
from priorsam.pipeline.basics.devices import choose_device
from priorsam.pipeline.priors.build import BuildOptions, build_priors


def timed_map(run, frame, out, options):
    """Seconds in all, loading the network included, and seconds in the network."""
    inside, probabilities = [], Predictor._probabilities

    def counted(predictor, *inputs):
        assert predictor.network  # loads it, outside the count
        start = time.perf_counter()
        result = probabilities(predictor, *inputs).cpu()
        inside.append(time.perf_counter() - start)
        return result

    with patch.object(Predictor, "_probabilities", counted):
        start = time.perf_counter()
        predict(run, frame, out, options=options)
        return time.perf_counter() - start, sum(inside)


def busy_share(run, frame, store, options):
    """Of a build with SAM loaded, the share of the time that the GPU spends in kernels and copies."""
    settings = Run.open(run).record.priors.settings.model_dump()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        start = time.perf_counter()
        build_priors(frame, store, options=options, **settings)
        seconds = time.perf_counter() - start
    return sum(event.self_device_time_total for event in profiler.key_averages()) / 1e6 / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="trained with priors and prior dropout")
    parser.add_argument("frame")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    build, on_gpu = BuildOptions(device=options.device), choose_device(options.device).type == "cuda"
    with tempfile.TemporaryDirectory() as scratch:
        if on_gpu:
            timed_map(options.run, options.frame, Path(scratch, "warm.tif"), MapOptions(f"{scratch}/warm", build=build))
            print(f"The GPU is busy {busy_share(options.run, options.frame, f'{scratch}/busy', build):.0%} of a build")
        stored, without = MapOptions(f"{scratch}/store", build=build), MapOptions(use_priors=False, build=build)
        for name, how in (("with SAM", stored), ("stored priors", stored), ("no priors", without)):
            seconds, inside = timed_map(options.run, options.frame, Path(scratch, f"{name}.tif"), how)
            print(f"{name}: {seconds:.2f} s, {inside / seconds:.0%} in the network", flush=True)


if __name__ == "__main__":
    main()
