"""What a bucket costs with 50 ms added to each request, and at which rates it becomes the limit.

python benchmarks/bucket_speed.py [--rounds 2]

The S3 server and the delay run on this machine, so their CPU time counts against the bucket.
"""

import argparse
import asyncio
import itertools
import os
import tempfile
import threading
import time
from concurrent import futures
from pathlib import Path

import numpy as np
from commands import volery
from s3 import BUCKET, s3_server

from volery.common.locations import storage_at
from volery.replay_server.log import WriteAheadLog
from volery.runs.folder import RunFolder
from volery.runs.history import read_rows
from volery.runtime.shard_server import GroupCommit

DELAY_SECONDS, CHUNKS_IN_FLIGHT = 0.05, 8
SAC = "sac --env HalfCheetah-v5 --algo.warmup-steps 1000 --eval.every 0 --stop.seconds 110"
CASES = {
    "SAC on HalfCheetah": SAC,
    "with a tiny network": f"{SAC} --algo.width 16 --algo.batch-size 16 --stop.seconds 55",
}


def start_delaying_relay(port: int) -> int:
    """Every byte of a reply arrives 50 ms late. Returns the relay's port."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
        try:
            while data := await reader.read(1 << 20):
                loop.call_later(delay, writer.write, data) if delay else writer.write(data)
        except ConnectionError:
            pass
        loop.call_later(2 * delay, writer.close)

    async def link(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer, 0), copy(far_reader, writer, DELAY_SECONDS))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(link, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return server.sockets[0].getsockname()[1]


def steps_per_second(flags: str, place: object) -> float:
    """From 10 s after the first update, until the run begins to end. Checkpoints are taken as usual."""
    volery("train", *flags.split(), "--run-dir", place)
    rows = [row for row in read_rows(RunFolder.at(str(place)).metrics) if row.get("updates")]
    first, last = rows[2], rows[-3]
    return (last["env_steps"] - first["env_steps"]) / (last["time"] - first["time"])


def megabytes_per_second(place: object, chunk_bytes: int, seconds: float = 5.0) -> float:
    """One shard's log, fed like one actor feeds it, with data that does not compress."""
    log, data = WriteAheadLog(storage_at(str(place)), 1), np.random.default_rng(0).bytes(chunk_bytes)
    commit, in_flight, count = GroupCommit(log), set(), 0
    log.start_segment({})
    commit.when_durable(None).result()
    started = time.monotonic()
    while time.monotonic() - started < seconds:
        while len(in_flight) < CHUNKS_IN_FLIGHT:
            log.append(data)
            in_flight.add(commit.when_durable(None))
        done, in_flight = futures.wait(in_flight, return_when=futures.FIRST_COMPLETED)
        count += len([each.result() for each in done])
    rate = count * chunk_bytes / 1e6 / (time.monotonic() - started)
    futures.wait(in_flight)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=2)
    rounds, names = parser.parse_args().rounds, itertools.count()
    with s3_server() as server, tempfile.TemporaryDirectory() as scratch:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{start_delaying_relay(server.port)}"
        roots = {"disk": Path(scratch), "bucket": f"s3://{BUCKET}"}
        for size in 64 << 10, 1 << 20, 4 << 20:
            rates = (
                f"{kind} {megabytes_per_second(f'{root}/{next(names)}', size):,.1f}" for kind, root in roots.items()
            )
            print(f"MB/s into one shard's log, in chunks of {size >> 10:,} kB:", ", ".join(rates), flush=True)
        for case, flags in CASES.items():
            found: dict[str, list[float]] = {kind: [] for kind in roots}
            for number in range(rounds):
                for kind in list(roots)[:: -1 if number % 2 else 1]:
                    found[kind].append(steps_per_second(flags, f"{roots[kind]}/{next(names)}"))
                    print(f"  {kind}: {found[kind][-1]:,.0f} steps/s", flush=True)
            print(f"{case}: the bucket costs {1 - sum(found['bucket']) / sum(found['disk']):.1%}")


if __name__ == "__main__":
    main()
