"""The tests' S3 server on loopback, for the benchmarks of runs in a bucket. `minio` must be installed."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from buckets import S3Server, client_variables

BUCKET = "runs"


@contextlib.contextmanager
def s3_server(host: str = "127.0.0.1") -> Iterator[S3Server]:
    """It has one bucket. This process and its children are set up to use it."""
    with tempfile.TemporaryDirectory() as scratch:
        server = S3Server(Path(scratch), host)
        try:
            server.s3.create_bucket(Bucket=BUCKET)
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                del os.environ[name]
            os.environ.update(client_variables(server.address))
            yield server
        finally:
            server.kill()
