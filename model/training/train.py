"""Starting a run, or continuing one."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, Unpack

from priorsam.flags import Location, TrainFlags
from priorsam.model.run import WEIGHTS, Run, RunRecord
from priorsam.model.settings import CLICK_SETTINGS, choose_settings
from priorsam.model.training.checkpoint import CHECKPOINT
from priorsam.model.training.clicks.rounds import train_round
from priorsam.model.training.continuing import block_keys, continued, require_same_settings
from priorsam.model.training.data import data_of, staging_folder
from priorsam.model.training.starting import (
    ARCHITECTURE_SETTINGS,
    Request,
    Start,
    TrainReport,
    existing_run,
    initial_network,
    new_record,
    only_writer,
)
from priorsam.model.training.team import Team, join_team
from priorsam.model.weights import check_backbone
from priorsam.pipeline.basics.commands import command
from priorsam.pipeline.basics.devices import (
    choose_device,
    choose_precision,
    describe_device,
    is_out_of_memory,
    stopping_if_dead,
)
from priorsam.pipeline.basics.files import absolute, redact
from priorsam.pipeline.basics.progress import Progress, as_callback, log, silent
from priorsam.pipeline.basics.settings import differences, read_toml
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.tile import release_sam
from priorsam.pipeline.scenes.ground import require_unseen
from priorsam.pipeline.scenes.source import open_manifest


@command
def train(
    manifest: Location,
    out: Location,
    *,
    priors: Location | None = None,
    root: Location | None = None,
    config: Location | None = None,
    init: Location | None = None,
    cache: Location | None = None,
    overwrite: bool = False,
    progress: Progress | bool = silent,
    **flags: Unpack[TrainFlags],
) -> TrainReport:
    """Train into the folder `out`, or continue the run that is there. With new clicks, that is a new round.

    Settings override those in the TOML file `config`, and an existing run supplies whatever is left out. `init` is a
    run whose weights to start from.
    """
    settings: dict[str, Any] = {
        key: value for key, value in flags.items() if key not in ("device", "precision", "compile")
    }
    existing = existing_run(folder := Path(out))
    # A run that failed before its first checkpoint holds nothing, so other settings may take its place.
    resumed = existing if (folder / CHECKPOINT).exists() else None
    if existing:
        init = init or (None if resumed else existing.record.initial_run)
        priors = priors or _local_store(existing.record)
    start = Start(run := Run.open(init), run.weights()) if init else None
    inherited = start.run.record.settings.model_dump(include=ARCHITECTURE_SETTINGS) if start else {}
    from_file = read_toml(absolute(config)) if config else {}
    stored = existing.record.settings if existing else None
    chosen = choose_settings(inherited, stored, (from_file, config), (settings, "Training settings"))
    if different := differences(inherited, {key: getattr(chosen, key) for key in inherited}):
        raise PriorsamError(f"{init} has {different}. Starting from a run keeps its architecture.")
    check_backbone(chosen.backbone, chosen.pretrained and not start and not resumed)
    if resumed:
        require_same_settings(resumed, chosen)
    if priors and chosen.fusion == "none":
        log.info("With --fusion none, the priors in %s are not read.", redact(priors))

    with join_team(choose_device(flags.get("device", "auto"))) as team, stopping_if_dead():
        source, contents = open_manifest(manifest, root)
        progress = as_callback(progress) if team.leads else silent
        if (precision := flags.get("precision", "auto")) == "int8":
            raise PriorsamError("--precision int8 is for SAM. Train in auto, bf16 or fp32.")
        request = Request(
            source, contents, folder, existing, chosen, priors, start, staging_folder(cache), precision, progress
        )
        if contents.sparse and chosen.recipe == "frozen" and not resumed and not (start and not start.run.record.fit):
            if idle := sorted({*from_file, *settings, *["compile"] * flags.get("compile", False)} - CLICK_SETTINGS):
                raise PriorsamError(
                    f"`{idle[0]}` is for training in steps, and sparse labels are fitted directly. "
                    "Leave it out, or give --recipe full."
                )
            if team.size > 1:
                raise PriorsamError("Sparse labels are fitted in seconds by one process. Run this without torchrun.")
            return train_round(request, team.device)
        return _train_in_steps(request, team, resumed, flags.get("compile", False), overwrite)


def _train_in_steps(request: Request, team: Team, resumed: Run | None, compiled: bool, overwrite: bool) -> TrainReport:
    from priorsam.model.training.journal import Journal  # matplotlib and tensorboard would slow a round of clicks
    from priorsam.model.training.loop import Trainer

    folder, settings, start, before = request.folder, request.settings, request.start, resumed and resumed.record
    if (folder / WEIGHTS).exists() and not resumed:
        raise PriorsamError(f"{folder} has weights but no {CHECKPOINT}, so it cannot continue. Choose another --out.")
    if settings.batch_size % (passes := team.size * settings.accumulate):
        raise PriorsamError(
            f"A batch of {settings.batch_size} does not divide into {passes} passes. Change --batch-size."
        )
    keys = block_keys(before) if before else ()
    data = data_of(request.source, request.manifest, request.priors, settings, request.cache, keys, request.progress)
    if start and not resumed:
        require_unseen(data.scenes, start.run.record.seen, start.run.folder)
    kept = before.precision if before and request.precision == "auto" else None
    precision = choose_precision(
        kept if kept and (kept, team.device.type) != ("fp16", "cpu") else request.precision, team.device
    )
    record = new_record(
        settings,
        data.classes,
        data.imagery,
        data.seen,
        start,
        priors=data.priors,
        data=data.identities,
        precision=precision,
        block_keys=data.block_keys,
    )
    run = Run(folder, continued(resumed, record, data) if resumed else record)

    with only_writer(folder, request.existing) if team.leads else nullcontext():
        release_sam()
        trainer = Trainer(run, initial_network(run.record, start, not resumed), data, team, precision, compiled)
        history = trainer.resume((before or record).settings)
        journal = Journal(run, history, overwrite) if team.leads else None
        if before and trainer.has_ended(history):
            if request.precision != "auto" and before.precision not in (None, precision):
                raise PriorsamError(
                    f"{folder} was trained with the precision {before.precision}. Choose another --out."
                )
        elif team.leads:
            log.info("Training on %s.", describe_device(team.device, precision))
            run.save_record()
        try:
            trainer.fit(history, journal, request.progress)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise PriorsamError(
                "The GPU is out of memory. Run the command again with a higher --accumulate."
            ) from error
    best = history.rows[history.best]
    return TrainReport(history.step, int(best["step"]), best["val_miou"], best["val_loss"], folder)


def _local_store(record: RunRecord) -> str | None:
    """A run from elsewhere must not make us contact the hosts that it names."""
    return record.priors.store if record.priors and Path(record.priors.store).is_dir() else None
