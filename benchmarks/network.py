"""Time the network's forward pass and the trainer's step, with priors and with --fusion none, in turns.

python benchmarks/network.py MANIFEST STORE [--device auto] [--rounds 5]
"""

import argparse
import statistics
import time

from priorsam.model.network.architecture import SWIN_S
from priorsam.model.network.dbnet import PriorSamDBNet
from priorsam.model.run import Run
from priorsam.model.settings import TrainSettings
from priorsam.model.training.data import load_data
from priorsam.model.training.loop import Trainer
from priorsam.model.training.starting import new_record
from priorsam.model.training.team import join_team
from priorsam.pipeline.basics.devices import choose_device, choose_precision, describe_device
from priorsam.pipeline.basics.guest import keep_freed_memory

# Both prior losses are on, which is the most that a step can cost.
SETTINGS = {"recipe": "full", "object_loss": 1.0, "boundary_loss": 0.1, "steps": 1000}


class Timed:
    """The real trainer on real crops. The adapter's cost depends on how varied the priors are."""

    def __init__(self, manifest, store, fusion, team, precision, **changes):
        settings = TrainSettings(fusion=fusion, **SETTINGS | changes)
        data = load_data(manifest, store, settings)
        run = Run("unused", new_record(settings, data.classes, data.imagery, (), None, priors=data.priors, data={}))
        self.trainer = Trainer(run, PriorSamDBNet(run.record.architecture), data, team, precision, compiled=False)
        self.batches = self.trainer.loader.batches(data.training, self.trainer._crop_numbers(0))

    def __next__(self):
        start = time.perf_counter()
        self.crop = next(self.batches)
        self.waited = time.perf_counter() - start
        return self.crop

    def round(self):
        """Seconds for a step, of those for data, and for a forward pass."""
        start = time.perf_counter()
        self.trainer._step(0, self)
        next(self.trainer.network.parameters()).sum().item()  # waits for the optimiser
        stepped = time.perf_counter()
        self.trainer._logits(self.crop).sum().item()
        return stepped - start, self.waited, time.perf_counter() - stepped


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("store")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--backbone", default=SWIN_S)
    parser.add_argument("--batch-size", type=int, default=8)
    options = parser.parse_args()

    keep_freed_memory()
    with join_team(choose_device(options.device)) as team:
        precision = choose_precision("auto", team.device)
        print(f"{describe_device(team.device, precision)}, the full recipe's network and batch")
        changes = {"backbone": options.backbone, "batch_size": options.batch_size}
        pair = [Timed(options.manifest, options.store, kind, team, precision, **changes) for kind in ("none", "acmf")]
        rounds = [[timed.round() for timed in pair] for _ in range(options.rounds + 1)][1:]
    for name, part in (("step", 0), ("forward", 2)):
        plain, fused = (statistics.median(times[side][part] for times in rounds) for side in (0, 1))
        ratio = statistics.median(b[part] / a[part] for a, b in rounds)
        print(f"{name}: none {plain:.3f} s, with priors {fused:.3f} s, {ratio:.2f}x")
    print(f"A step with priors waits {sum(b[1] for _, b in rounds) / sum(b[0] for _, b in rounds):.1%} for data")


if __name__ == "__main__":
    main()
