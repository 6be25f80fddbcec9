"""What a bucket costs with 50 ms added to each request, and at which rates it becomes the limit.

python benchmarks/bucket_speed.py [CASE ...] [--pairs 20]

A run on disk and a run in the bucket take turns of a few seconds, and each is paused during the other's. The S3 server
and the delay run on this machine, so their CPU time counts against the bucket.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import re
import statistics
import tempfile
import threading
import time
import urllib.request
from collections import Counter
from concurrent import futures
from pathlib import Path

import numpy as np
import psutil
from commands import Service, service
from s3 import BUCKET, S3Server, s3_server

# isort: split
from processes import free_port, wait_until

from volery.common.locations import storage_at
from volery.replay_server.log import WriteAheadLog
from volery.runtime.shard_server import GroupCommit

DELAY_SECONDS, CHUNKS_IN_FLIGHT, TURN_SECONDS = 0.05, 8, 6.0
SAC = "sac --env HalfCheetah-v5 --steps 1e7 --replay.capacity 1e6 --algo.warmup-steps 1000 --eval.every 0"
CASES = {"sac": SAC, "tiny": f"{SAC} --algo.width 16 --algo.batch-size 16"}
REQUEST = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) (\S+) HTTP/1.1\r\n")


def start_delaying_relay(port: int, requests: Counter[str]) -> int:
    """Every byte of a reply arrives 50 ms late. Counts the requests, and returns the relay's port."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
        try:
            while data := await reader.read(1 << 20):
                if request := REQUEST.match(data):
                    requests["LIST" if b"list-type=" in request[2] else request[1].decode()] += 1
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


class Contender:
    """A run that is paused, except during its turns. It is counted in updates, of which each step has one."""

    def __init__(self, stack: contextlib.ExitStack, flags: str, folder: str) -> None:
        self._port = free_port()
        self._run: Service = stack.enter_context(service(*flags.split(), "--metrics-port", self._port, run_dir=folder))
        wait_until(lambda: self._read_updates() > 1_000, "it trains", 300, 1)
        self._updates, self._pause = self._read_updates(), stack.enter_context(contextlib.ExitStack())
        self._pause.enter_context(self._run.paused())

    def take_turn(self) -> float:
        """Returns its steps per second."""
        self._pause.close()
        started = time.monotonic()
        time.sleep(TURN_SECONDS)
        before, self._updates = self._updates, self._read_updates()
        self._pause.enter_context(self._run.paused())
        return (self._updates - before) / (time.monotonic() - started)

    def _read_updates(self) -> float:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{self._port}/metrics") as reply:
            return sum(map(float, re.findall(rb"(?m)^volery_updates_total\S* (\S+)$", reply.read())))
        return 0


def compare(case: str, places: list[str], pairs: int, server: S3Server, requests: Counter[str]) -> None:
    with contextlib.ExitStack() as stack:
        runs, process = [Contender(stack, CASES[case], place) for place in places], psutil.Process(server.process.pid)
        requests.clear()
        server_seconds = -sum(process.cpu_times()[:2])
        rates = [[run.take_turn() for run in runs] for _ in range(pairs)]
        server_seconds += sum(process.cpu_times()[:2])
        per_second = {kind: round(count / pairs / TURN_SECONDS, 1) for kind, count in requests.items()}
    disk, bucket = (statistics.fmean(column) for column in zip(*rates, strict=True))
    error = statistics.stdev(first - second for first, second in rates) / pairs**0.5 / disk
    print(
        f"{case}: {disk:,.0f} steps/s on disk, {bucket:,.0f} in the bucket: {1 - bucket / disk:.1%} ± {error:.1%} less"
    )
    print(
        f"  requests/s: {per_second}; the server took {server_seconds / pairs / TURN_SECONDS:.1%} of a core", flush=True
    )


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
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}, log")
    parser.add_argument("--pairs", type=int, default=20)
    options, names, requests = parser.parse_args(), itertools.count(), Counter[str]()
    with s3_server() as server, tempfile.TemporaryDirectory() as scratch:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{start_delaying_relay(server.port, requests)}"
        roots = {"disk": Path(scratch), "bucket": f"s3://{BUCKET}"}
        for case in options.cases or [*CASES, "log"]:
            if case in CASES:
                compare(case, [f"{root}/{next(names)}" for root in roots.values()], options.pairs, server, requests)
                continue
            for size in 64 << 10, 1 << 20, 4 << 20:
                rates = {kind: megabytes_per_second(f"{root}/{next(names)}", size) for kind, root in roots.items()}
                found = ", ".join(f"{kind} {rate:,.1f}" for kind, rate in rates.items())
                print(f"MB/s into one shard's log, in chunks of {size >> 10:,} kB: {found}", flush=True)


if __name__ == "__main__":
    main()
