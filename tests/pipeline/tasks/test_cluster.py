"""Real drivers, workers, schedulers and an S3 server, all on loopback."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
import zlib
from collections import Counter

import numpy as np
import psutil
import pytest
import zarr
from helpers import blocks, build, picture, wait_until, write

from priorsam.pipeline.basics.files import redact
from priorsam.pipeline.geometry.tiles import Tiling
from priorsam.pipeline.tasks.clusters import worker_environments

SHAPE = (640, 1000)
PIXELS = picture(blocks(*SHAPE))
TILES = 160


def arrays(store, **options):
    return np.stack([zarr.open_array(f"{store}/a/{name}", mode="r", **options)[:] for name in ("sgo", "sgb")])


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return write(tmp_path_factory.mktemp("cluster") / "a.tif", PIXELS)


@pytest.fixture(scope="module")
def expected(image):
    build(image, image.with_name("s"))
    return arrays(image.with_name("s"))


@pytest.fixture
def spawn():
    started = []

    def start(*words, **options):
        started.append(
            subprocess.Popen([sys.executable, *map(str, words)], start_new_session=True, text=True, **options)
        )
        return started[-1]

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture
def drive(spawn, image, tmp_path):
    def start(*flags, seconds=0, source=image, out=tmp_path / "s", **options):
        words = "priors", "build", source, "--out", out, "--tile", 64, "--device", "cpu", *flags
        return spawn("-m", "drive", tmp_path / "log", seconds, *words, stderr=subprocess.PIPE, **options)

    return start


@pytest.fixture
def calls(tmp_path):
    """(process, checksum of the tile) for each run of the stand-in."""
    (tmp_path / "log").touch()
    return lambda: [
        tuple(map(int, line.split())) for line in (tmp_path / "log").read_text().splitlines(True) if line[-1] == "\n"
    ]


@pytest.fixture
def cluster(spawn, tmp_path):
    file, quiet = tmp_path / "scheduler.json", {"stderr": subprocess.DEVNULL}
    loopback = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file
    scheduler = spawn("-m", "distributed.cli.dask_scheduler", *loopback, "--port", 0, **quiet)
    wait_until(lambda: file.exists() and file.stat().st_size)
    return (
        file,
        scheduler,
        lambda: spawn("-m", "distributed.cli.dask_worker", *loopback, "--nthreads", 1, "--no-nanny", **quiet),
    )


def finish(process):
    errors = process.communicate(timeout=120)[1]
    assert "Traceback" not in errors, errors
    return process.returncode, errors


def test_two_local_workers_listen_on_loopback_and_give_the_same_arrays(drive, calls, tmp_path, expected):
    driver = drive("--workers", 2, seconds=0.03)
    wait_until(lambda: len({process for process, _ in calls()}) == 2)
    family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
    assert {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"} == {
        "127.0.0.1"
    }
    assert finish(driver)[0] == 0
    assert np.array_equal(arrays(tmp_path / "s"), expected)


def test_three_shards_started_together_share_a_new_store(drive, calls, tmp_path, expected):
    shards = [drive("--shard", f"{i}/3") for i in range(3)]
    assert [finish(shard)[0] for shard in shards] == [0, 0, 0]
    assert sorted(Counter(process for process, _ in calls()).values()) == [53, 53, 54]
    assert np.array_equal(arrays(tmp_path / "s"), expected)


def test_twenty_kills_lose_nothing_and_repeat_no_finished_tile(drive, cluster, calls, tmp_path, expected):
    (file, _, start_worker), rng, tiling = cluster, random.Random(0), Tiling(SHAPE, 64)
    checksums = {
        tile: zlib.crc32(np.moveaxis(PIXELS, 0, 2)[tiling.view(*tile).slices].tobytes())
        for tile in np.ndindex(tiling.shape)
    }
    assert len(set(checksums.values())) == TILES
    starters = [lambda: drive("--scheduler", file, seconds=0.4), start_worker, start_worker]
    processes, snapshots = [start() for start in starters], []
    for _ in range(20):
        before = len(calls())
        wait_until(lambda before=before: len(calls()) > before)
        time.sleep(rng.uniform(0, 0.4))
        processes[victim := rng.randrange(3)].kill()
        done = {checksums[y, x] for y, x in checksums if (tmp_path / f"s/a/sgb/c/{y}/{x}").exists()}
        snapshots.append((done, len(calls())))
        processes[victim] = starters[victim]()
    processes[0].kill()
    assert finish(drive("--scheduler", file))[0] == 0
    assert np.array_equal(arrays(tmp_path / "s"), expected)
    assert all(not done & {checksum for _, checksum in calls()[seen:]} for done, seen in snapshots)


@pytest.mark.parametrize(("victim", "message"), [("worker", "no workers for 6 s"), ("scheduler", "Lost the scheduler")])
def test_losing_the_cluster_is_an_error_and_not_a_hang(drive, cluster, calls, victim, message):
    file, scheduler, start_worker = cluster
    worker, driver = start_worker(), drive("--scheduler", file, "--wait", 6, seconds=0.2)
    wait_until(calls)
    (worker if victim == "worker" else scheduler).kill()
    status, errors = finish(driver)
    assert status == 1 and message in errors


@pytest.mark.parametrize(("number", "flags"), [(signal.SIGTERM, ()), (signal.SIGINT, ("--workers", 2))])
def test_a_signal_stops_the_build_and_says_how_to_go_on(drive, calls, tmp_path, number, flags):
    driver = drive(*flags, seconds=1)
    wait_until(calls)
    os.killpg(driver.pid, number)
    status, errors = finish(driver)
    assert status == 128 + number and "run the same command" in errors
    assert len(calls()) < 12


def test_imagery_and_store_on_s3_leave_no_credential_behind(drive, image, expected, calls, tmp_path):
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        keys = {"key": "AKIDTEST", "secret": "very-secret", "endpoint_url": endpoint}
        s3 = s3fs.S3FileSystem(**keys, use_listings_cache=False)
        s3.mkdir("bucket")
        s3.put(str(image), "bucket/in/a.tif")
        environment = os.environ | {
            "AWS_ACCESS_KEY_ID": keys["key"],
            "AWS_SECRET_ACCESS_KEY": keys["secret"],
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            # Should a library ignore the endpoint, its request still goes no further than this server.
            **dict.fromkeys(("https_proxy", "HTTPS_PROXY", "GDAL_HTTPS_PROXY"), endpoint),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1"),
        }
        for _ in range(2):
            status, errors = finish(drive(source="s3://bucket/in", out="s3://bucket/s", env=environment))
            assert status == 0, errors
        assert len(calls()) == TILES
        signed = s3.url("bucket/in/a.tif")
        status, signed_errors = finish(
            drive("--shard", "0/80", source=signed, out=tmp_path / "signed", env=environment)
        )
        assert status == 0, signed_errors
        assert "AKID" in signed and "AKID" not in signed_errors + (tmp_path / "signed/a/zarr.json").read_text()
        assert np.array_equal(arrays("s3://bucket/s", storage_options=keys), expected)
        metadata = b"".join(s3.cat([path for path in s3.find("bucket/s") if path.endswith(".json")]).values()).decode()
        assert (
            "s3://bucket/in/a.tif" in metadata and "secret" not in metadata + errors and "AKID" not in metadata + errors
        )
    finally:
        server.stop()


def test_urls_lose_their_secrets():
    assert redact("cannot read 'https://me:pw@host/a.tif?X-Sig=abc&b=1' now") == "cannot read 'https://host/a.tif' now"


def test_each_worker_gets_one_of_the_visible_gpus():
    assert [env["CUDA_VISIBLE_DEVICES"] for env in worker_environments(3, ["4", "GPU-a"])] == ["4", "GPU-a", "4"]
