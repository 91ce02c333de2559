"""The settings that commands share with their functions. Each key is a keyword, and with a `Flag` also a flag.

A key that is left out takes its value from the manifest, the store or the run, and otherwise its default.
This module imports no library, so that `--help` is instant.
"""

from collections.abc import Sequence
from os import PathLike
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypedDict

Location = str | PathLike[str]
Device = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "fp32", "bf16", "fp16", "int8"]
SamModel = Literal["vit_h", "vit_l", "vit_b"]
FusionKind = Literal["acmf", "residual", "concat", "none"]
Names = str | Sequence[str]
"""Class names, as a list or with commas between them."""


class Flag(NamedTuple):
    help: str
    default: str | None = None
    metavar: str | None = None


class Cluster(Protocol):
    """Such as dask-jobqueue gives."""

    @property
    def scheduler_address(self) -> Any: ...


class DeviceFlags(TypedDict, total=False):
    device: Annotated[Device, Flag("Where models run.", "auto")]
    precision: Annotated[Precision, Flag("auto is the fastest that suits. int8 is for SAM on a CPU.", "auto")]


class SamFlags(DeviceFlags, total=False):
    checkpoint: Annotated[Location | None, Flag("SAM's weights, for a host with no network.", metavar="FILE")]
    compile: Annotated[bool | None, Flag("Fuse SAM's kernels, which takes a minute once.", "for large jobs")]


class ClusterFlags(TypedDict, total=False):
    workers: Annotated[int | None, Flag("Local workers.", "one per GPU for large jobs")]
    scheduler: Annotated[str | Cluster | None, Flag("A Dask scheduler, or its scheduler file.", metavar="ADDRESS")]
    wait: Annotated[float, Flag("How long a cluster may have no workers.", "600", "SECONDS")]
    shard: Annotated[str | tuple[int, int], Flag("Do share I of N, from 0.", "0/1", "I/N")]
    dry_run: Annotated[bool, Flag("Count the work, time a little of it, and write nothing.")]


class BuildFlags(SamFlags, ClusterFlags, total=False):
    overwrite: Annotated[bool, Flag("Rebuild scenes whose imagery or precision has changed.")]
    preset: Annotated[Literal["paper"], Flag("The defaults of the settings below.")]
    model: Annotated[SamModel, Flag("SAM's size.", "vit_h")]
    tile: Annotated[int, Flag("Pixels a side that SAM sees at once.", "1024")]
    bands: Annotated[str | Sequence[int] | None, Flag("Bands for SAM.", "by colour tags", "R,G,B")]
    stability: Annotated[float, Flag("Lower covers more ground.", "0.75")]
    max_objects: Annotated[int, Flag("Per 256 x 256 px.", "50")]
    min_area: Annotated[int, Flag("Smallest object, in pixels.", "50")]
    points_per_side: Annotated[int, Flag("Of the grid of prompts.", "16")]
    predicted_iou: Annotated[float, Flag("Lowest quality that SAM may give a mask.", "0.7")]
    nms_iou: Annotated[float, Flag("Box overlap that makes a duplicate.", "0.7")]


class TrainFlags(DeviceFlags, total=False):
    compile: Annotated[bool, Flag("Use torch.compile.")]
    recipe: Annotated[
        Literal["default", "frozen", "full", "paper"], Flag("The defaults of the settings below.", "frozen")
    ]
    backbone: Annotated[str, Flag("A timm model.", "DINOv2-S", "NAME")]
    fusion: Annotated[FusionKind, Flag("How priors join the image.", "acmf")]
    ssp: Annotated[Literal["shared", "independent"], Flag("One adapter, or one a scale.", "shared")]
    width: Annotated[int, Flag("The decoder's channels.", "32")]
    crop: Annotated[int, Flag("64, 128, 256 or 512 px.", "256")]
    epochs: Annotated[int, Flag("The run's length.")]
    steps: Annotated[int | None, Flag("The run's length in optimiser steps, in place of epochs.", "800")]
    batch_size: Annotated[int, Flag("Crops a step, over all processes.", "16")]
    accumulate: Annotated[int, Flag("Passes a step, to save memory.", "1")]
    learning_rate: Annotated[float, Flag("The peak rate.", "0.001")]
    object_loss: Annotated[float, Flag("Its weight. The paper's is 1.", "0")]
    boundary_loss: Annotated[float, Flag("Its weight. The paper's is 0.1.", "0")]
    prior_dropout: Annotated[float, Flag("Share of crops shown no priors.", "0.15")]
    fraction: Annotated[float, Flag("The part of the ground to train on.", "1")]
    seed: Annotated[int, Flag("Of the weights and the crops.", "0")]
    # The command takes these from --config. `TrainSettings` says what they do.
    pretrained: bool
    object_pooling: bool
    object_edges: bool
    voting: bool
    smoothing: bool
    optimizer: Literal["adamw", "muon", "sgd"]
    backbone_rate: float
    weight_decay: float
    schedule: Literal["cosine", "constant"]
    clip: float | None
    select: Literal["miou", "loss", "last"]
    patience: int
    class_balance: float
    jitter: float


class MapFlags(SamFlags, total=False):
    priors: Annotated[Location | None, Flag("Read priors here, and build missing ones here.", metavar="STORE")]
    no_priors: Annotated[bool, Flag("Run without SAM.")]
    tta: Annotated[bool, Flag("Average over the eight flips and turns, at eight times the cost.")]
    overlap: Annotated[float, Flag("Of neighbouring windows.", "0.25")]


class PredictFlags(MapFlags, ClusterFlags, total=False):
    confidence: Annotated[bool, Flag("Also write NAME.confidence.tif.")]
    png: Annotated[bool, Flag("Fill the folder with PNGs, for plain images.")]
    min_area: Annotated[float, Flag("Merge smaller patches and holes into their neighbours.", metavar="M2")]
    vector: Annotated[Location | None, Flag("Also write polygons: .gpkg, .geojson or a folder.", metavar="M.gpkg")]
    classes: Annotated[Names, Flag("Write the polygons of only these.", metavar="A,B")]
    square: Annotated[Names, Flag("Give these classes' polygons straight walls and right angles.", metavar="A,B")]
    simplify: Annotated[float, Flag("The polygons' tolerance.", metavar="PIXELS")]
    zones: Annotated[Location | None, Flag("Also measure the classes in each of these polygons.", metavar="FILE")]
    zone_field: Annotated[str | None, Flag("The field that names each zone.", "one with distinct text", "NAME")]
