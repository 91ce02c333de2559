"""Time the network's forward pass and a training step, with priors and with --fusion none, in turns.

python benchmarks/network.py STORE [--device auto] [--batch-size 4] [--rounds 5]
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
import torch

from priorsam.model.network.dbnet import Architecture, PriorSamDBNet
from priorsam.model.training import losses
from priorsam.pipeline.devices import choose_device, choose_precision, describe_device, keep_freed_memory
from priorsam.pipeline.priors.arrays import ScenePriors
from priorsam.pipeline.priors.store import PriorStore
from priorsam.pipeline.scenes.tiles import Window


def real_priors(location, count):
    """The adapter's cost depends on how varied the priors are, so random ones would not do."""
    store = PriorStore.open(location)
    records = [record for record in store.scenes.values() if store.done(record)[0, 0] and min(record.shape) >= 256]
    crops = [
        ScenePriors(store.location, records[i * len(records) // count]).read(Window(0, 0, 256, 256))
        for i in range(count)
    ]
    return [torch.from_numpy(np.stack(layer)) for layer in zip(*crops, strict=True)]


def forward(network, autocast, image, label, sgo, sgb):
    with torch.no_grad(), autocast:
        return network.eval()(image, sgo, sgb).sum().item()


def step(network, autocast, image, label, sgo, sgb):
    with autocast:
        logits = network.train()(image, sgo, sgb)
    loss = losses.cross_entropy(logits, label)
    if network.priors is not None:
        arguments = logits.softmax(1), sgo, sgb
        loss = loss + losses.object_loss(*arguments) + 0.1 * losses.boundary_loss(*arguments)
    network.zero_grad()
    loss.backward()
    return next(network.parameters()).grad.sum().item()


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a prior store to take crops from")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    keep_freed_memory()
    device, count = choose_device(options.device), options.batch_size
    precision = choose_precision("auto", device)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16")
    batch = [torch.randn(count, 3, 256, 256), torch.randint(6, (count, 256, 256)), *real_priors(options.store, count)]
    batch = [part.to(device) for part in batch]
    networks = [PriorSamDBNet(Architecture(6, fusion=fusion)).to(device) for fusion in ("none", "acmf")]
    print(f"{describe_device(device, precision)}, Swin-S, batches of {count} x 256 px")
    for work in (forward, step):
        calls = [partial(work, network, autocast, *batch) for network in networks]
        rounds = [[seconds(call) for call in calls] for _ in range(options.rounds + 1)][1:]
        plain, fused = (statistics.median(column) / count for column in zip(*rounds, strict=True))
        ratio = statistics.median(b / a for a, b in rounds)
        print(f"{work.__name__}: none {1e3 * plain:.1f} ms a crop, acmf {1e3 * fused:.1f} ms, {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    main()
