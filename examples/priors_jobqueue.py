"""Build priors on workers that dask-jobqueue asks SLURM for. Needs the `slurm` extra.

    python priors_jobqueue.py SOURCE STORE --jobs 8 --directive=--gres=gpu:1 --directive=--partition=gpu

Whoever can reach a Dask scheduler can run code as you, so this one takes only workers that hold its one-off TLS key.
"""

import argparse
import logging
import sys

from dask_jobqueue import SLURMCluster

from priorsam.cli.console import reporting
from priorsam.pipeline.errors import PriorsamError
from priorsam.pipeline.priors.build import BuildOptions, build_priors
from priorsam.pipeline.priors.workers import Workers


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("store")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--cores", type=int, default=3, help="for each job")
    parser.add_argument("--directive", action="append", default=[], help="one more #SBATCH line")
    parser.add_argument("--interface", help="the network that the nodes share, such as ib0")
    parser.add_argument("--model", help="by default the manifest's, or vit_h")
    options = parser.parse_args()

    with (
        SLURMCluster(
            cores=options.cores,
            processes=1,
            memory="8GB",
            walltime="04:00:00",
            interface=options.interface,
            job_extra_directives=[*options.directive, "--requeue"],
            job_script_prologue=[
                f"export DASK_DISTRIBUTED__NANNY__PRE_SPAWN_ENVIRON='{{}}' OMP_NUM_THREADS={options.cores}"
            ],
            worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
            scheduler_options={"dashboard_address": "127.0.0.1:0"},
            security=True,
            shared_temp_directory=".",
            silence_logs=logging.CRITICAL,
        ) as cluster,
        reporting() as progress,
    ):
        cluster.scale(jobs=options.jobs)
        how = BuildOptions(workers=Workers(scheduler=cluster, wait=24 * 3600))  # jobs may queue for long
        settings = {"model": options.model} if options.model else {}
        report = build_priors(options.source, options.store, options=how, progress=progress, **settings)
    print(f"Built {report.tiles_built:,} of {report.tiles_total:,} tiles.")


if __name__ == "__main__":
    try:
        main()
    except PriorsamError as error:
        sys.exit(f"Error: {error}")
