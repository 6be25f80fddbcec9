"""Storage in a bucket, against a real S3 server."""

import contextlib
import http.server
import io
import itertools
import logging
import pickle  # noqa: TID251
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from botocore.awsrequest import AWSResponse
from buckets import KEY, SECRET
from processes import wait_until
from urllib3 import HTTPResponse

from volery.common.bucket import background, client, parts
from volery.common.bucket.path import BucketPath
from volery.common.errors import UserError
from volery.common.locations import locate, on_disk, storage_at
from volery.common.storage import ClaimLost, StorageUnavailable, line_appender


@pytest.fixture
def root(bucket):
    return storage_at(bucket.path / "run")


@pytest.fixture
def requests(monkeypatch):
    """Has the operation of each request. Its `before` is called with each one's number."""

    class Requests(list):
        before = None

    seen, new_client = Requests(), client._new_client

    def note(model, **_):
        seen.append(model.name)
        if seen.before:
            seen.before(len(seen))

    def watched(name):
        (made := new_client(name)).meta.events.register("before-call.s3", note)
        return made

    monkeypatch.setattr(client, "_new_client", watched)
    return seen


@pytest.mark.parametrize("typed", ["s3://abc/d/e", "S3://abc/d/e/", "s3://abc//d/./e", Path("s3://abc/d/e")])
def test_an_address_as_people_type_it(typed):
    assert (locate(typed), str(locate(typed))) == (BucketPath("abc", "d/e"), "s3://abc/d/e")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("s3://", "names no bucket"),
        ("s3://host:9000/bucket", "AWS_ENDPOINT_URL"),
        ("s3://abc/../other", r"no \.\."),
        ("s3://abc/a\nb", "printable"),
        ("s3://abc/" + "x" * 900, "at most 800 bytes"),
        ("s3://id:hunter2/x@abc/run", "cannot hold a login"),
        ("gs://abc/run", "gs:// addresses cannot be used"),
    ],
)
def test_a_wrong_address_is_refused(typed, message):
    with pytest.raises(UserError, match=message) as refusal:
        locate(typed)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["disk", "bucket"])
def test_both_kinds_of_storage_behave_alike(kind, request, tmp_path):
    root = (request.getfixturevalue("root") if kind == "bucket" else storage_at(tmp_path / "run")).claim("claims", 1)
    file, odd = root / "a" / "file", root / "a" / "file é&<%2F+ x"
    for read in file.read_bytes, file.stat:
        with pytest.raises(FileNotFoundError):
            read()
    assert (file.exists(), file.take(), (root / "a").iterdir()) == (False, None, [])
    assert (file.create(b"cut sho"), file.create(b"second")) == (True, False)
    with contextlib.closing(line_appender(file)) as lines:
        lines.append(b"whole\n")
    odd.write(io.BytesIO(b"odd"))
    (root / "ab").write(b"")
    file.touch()
    assert (file.read_bytes(), file.stat().st_size, odd.read_bytes()) == (b"cut sho\nwhole\n", 14, b"odd")
    assert ([x.name for x in root.iterdir()], [x.name for x in root.subfolders()]) == (
        ["a", "ab", "claims"],
        ["a", "claims"],
    )
    assert ((root / "a").exists(), (root / "a").is_file(), (root / "a").iterdir()) == (True, False, [file, odd])
    assert (file.take(), file.exists(), odd.exists()) == (b"cut sho\nwhole\n", False, True)
    (root / "a").delete()
    assert [x.name for x in root.iterdir()] == ["ab", "claims"]


def test_many_appends_make_few_objects_and_a_reader_never_sees_a_wrong_byte(bucket, root, monkeypatch):
    monkeypatch.setattr(parts, "_MERGED_AT_ONCE", 4)
    monkeypatch.setattr(parts, "_READ_AHEAD", 2)
    rng, whole, readers = random.Random(0), b"", []
    appender = (file := root / "log").appender()
    for count in range(1, 64):
        appender.append(data := rng.randbytes(rng.randrange(1, 50)), durable=True)
        whole += data
        assert len(bucket.keys()) == count % 4 + count // 4 % 4 + count // 16
        if count % 10 == 3:
            readers.append((reader := file.open("rb"), reader.read(1), len(whole)))
    for reader, first, size in readers:  # whose parts have been merged away since
        assert len(found := first + reader.read()) >= size
        assert found == whole[: len(found)]
    with file.open("rb") as reader:
        assert (reader.seek(-100, io.SEEK_END), reader.read()) == (len(whole) - 100, whole[-100:])
    appender.close()
    assert bucket.contents() == {"run/log": whole}


def test_what_a_killed_merge_or_a_lost_part_leaves(bucket, root):
    for offset, data in (0, b"abcd"), (1, b"b"), (2, b"cd"), (4, b"e"), (9, b"after a gap"):
        bucket.put(parts.part_key("run/log", offset), data)
    assert ((root / "log").read_bytes(), root.iterdir()) == (b"abcde", [root / "log"])
    (root / "log").appender().append(b"fghi", durable=True)
    assert (root / "log").read_bytes() == b"abcdefghi"
    (root / "log").delete()
    assert bucket.keys() == []


def test_two_processes_that_append_to_one_file_lose_nothing(root):
    appenders = [(root / "log").appender() for _ in range(2)]
    for number in range(6):
        appenders[number % 2].append(b"%d" % number, durable=True)
    assert (root / "log").read_bytes() == b"012345"


def test_of_many_that_create_a_file_at_once_one_does(root):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: (root / "lease").create(b"%d" % number), range(8)))
    assert (sum(won), (root / "lease").read_bytes()) == (1, b"%d" % won.index(True))


CHANGES = {
    "replace": lambda root: (root / "a" / "file").write(b"stale"),
    "add": lambda root: (root / "a" / "new").write(b"stale"),
    "touch": lambda root: (root / "a" / "file").touch(),
    "delete": lambda root: (root / "b").delete(),
    "start a segment": lambda root: (root / "a" / "new").appender(is_new=True).append(b"stale", durable=True),
    "append": lambda root: (root / "a" / "file").appender().append(b"stale", durable=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_writer_that_wakes_after_a_takeover_undoes_nothing_of_its_successor(change, requests, bucket):
    refused = 0
    for frozen_at in itertools.count(1):
        root, left = storage_at(bucket.path / str(frozen_at)), {}
        stale = root.claim("claims", 1)
        for name in "ab":
            (stale / name / "file").write(b"old")

        def take_over(number, root=root, left=left, frozen_at=frozen_at):
            if number == frozen_at:
                successor = root.claim("claims", 2)
                file = successor / "a" / "file"
                file.appender().append(b"new", durable=True) if change == "append" else file.write(b"new")
                for folder in "ab":
                    (successor / folder / "new").write(b"new")
                left.update({x: x.read_bytes() for x in (root / "a/file", root / "a/new", root / "b/new")})

        requests.clear()
        requests.before = take_over
        try:
            CHANGES[change](stale)
        except ClaimLost:
            refused += 1
        requests.before = None
        if not left:  # it makes fewer requests
            break
        assert {file: file.read_bytes() for file in left} == left, f"frozen before request {frozen_at}"
    assert refused >= 2


def test_a_late_claim_loses_and_a_lost_one_writes_nothing(bucket, root, monkeypatch):
    monkeypatch.setattr(background, "_RECHECK_SECONDS", 0)
    appender = ((older := root.claim("claims", 1)) / "log").appender()
    newer = root.claim("claims", 3)
    before = bucket.contents()
    for write in lambda: root.claim("claims", 2), lambda: appender.append(b"x", durable=True), (older / "log").delete:
        with pytest.raises(ClaimLost):
            write()
    newer.check_claim()
    assert bucket.contents() == before


@pytest.mark.parametrize(("header", "sent"), [("If-None-Match", None), ("If-Match", None), ("If-Match", '"other"')])
def test_a_store_that_ignores_or_misreads_a_condition_is_refused(header, sent, bucket, root):
    def change(request, **_):
        if header in request.headers:
            del request.headers[header]
            if sent:
                request.headers[header] = sent

    root._client._connection.s3.meta.events.register("before-sign.s3", change)
    with pytest.raises(UserError, match="does not obey conditional writes"):
        root.claim("claims", 1)
    assert bucket.keys() == []
    if sent:
        bucket.put("run/file", b"")
        with pytest.raises(StorageUnavailable, match="never as the bucket's listing says"):
            (root / "file").write(b"x")


@pytest.mark.parametrize("status", [200, 404, 412, 502])
def test_a_proxys_page_is_never_taken_for_the_stores_answer(status, bucket, root):
    file, count = root.claim("claims", 1) / "file", itertools.count()

    def answer_every_other(request, **_):
        page = HTTPResponse(io.BytesIO(b"<html><body>Away</body></html>"), preload_content=False)
        return None if next(count) % 2 else AWSResponse(request.url, status, {}, page)

    root._client._connection.s3.meta.events.register("before-send.s3", answer_every_other)
    file.write(b"x")
    assert (file.exists(), file.read_bytes(), bucket.contents()["run/file"]) == (True, b"x", b"x")


def test_credentials_that_are_renewed_in_their_file_are_picked_up(root, monkeypatch, tmp_path):
    def store_keys(secret):
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {secret}\n")

    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    store_keys(SECRET)
    claimed = root.with_timeout(600).claim("claims", 1)
    store_keys("has-expired")
    root._client._connection._open()
    with ThreadPoolExecutor() as pool:
        checked = pool.submit(claimed.check_claim)
        assert "SignatureDoesNotMatch" in wait_until(lambda: root.outage, "it is refused")
        store_keys(SECRET)
        checked.result()


def test_a_write_whose_answer_was_lost_counts_once(bucket, root, monkeypatch):
    monkeypatch.setattr(client, "_SILENCE_SECONDS", 0.5)
    appender = (root.with_timeout(600) / "log").appender()
    for write in (
        lambda: (root.with_timeout(600) / "lease").create(b"x"),
        lambda: not appender.append(b"x", durable=True),
    ):
        bucket.relay.drops_replies, before = True, bucket.contents()
        with ThreadPoolExecutor() as pool:
            result = pool.submit(write)
            wait_until(lambda before=before: bucket.contents() != before and root.outage, "it has arrived")
            bucket.relay.restore()
            assert result.result()
    assert bucket.contents() == {"run/lease": b"x", "run/log": b"x"}


def test_an_absent_store_is_named_and_waited_for_and_no_file_is_taken_for_missing(bucket, root, monkeypatch):
    monkeypatch.setattr(client, "_SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(client.logger, "handlers", [handler := logging.StreamHandler(log := io.StringIO())])
    handler.setLevel(logging.WARNING)
    (file := root.with_timeout(600) / "file").write(b"x")
    bucket.relay.is_cut = True
    with ThreadPoolExecutor() as pool:
        read = pool.submit(file.read_bytes)
        with pytest.raises(
            StorageUnavailable, match=f"s3://{bucket.name} at http://{bucket.relay.address}: Read timeout"
        ):
            file.with_timeout(1).exists()
        assert f"waiting for s3://{bucket.name} at" in wait_until(log.getvalue, "it is named")
        bucket.relay.restore()
        assert (read.result(), file.outage) == (b"x", None)


def test_what_need_not_be_durable_waits_for_no_request(bucket, root, monkeypatch):
    monkeypatch.setattr(background, "DELAY_SECONDS", 0.05)
    root = root.with_timeout(600)
    rewriter, appender, poll = (root / "status").rewriter(), (root / "log").appender(), root.poller(root.exists)
    bucket.relay.is_cut, threads = True, threading.active_count()
    for number in range(1_000):
        rewriter.rewrite(b"%d" % number)
        appender.append(b".")
        assert poll() is None
    assert threading.active_count() - threads < 20
    bucket.relay.restore()
    wait_until(poll, "the poll has a result")
    wait_until(
        lambda: (root / "log").stat().st_size == 1_000 and bucket.contents().get("run/status") == b"999", "all is up"
    )


def test_a_large_file_is_uploaded_in_pieces_under_the_same_conditions(requests, bucket, root, monkeypatch):
    monkeypatch.setattr(client, "_MAX_PUT_BYTES", 5 << 20)
    (root / "large").write(data := random.Random(0).randbytes(6 << 20))
    assert ((root / "large").create(bytes(6 << 20)), (root / "large").read_bytes() == data) == (False, True)
    # The requests are not counted: MinIO may close its connection after a refusal, and the next is then sent twice.
    assert ("UploadPart" in requests, "PutObject" in requests, bucket.unfinished_uploads()) == (True, False, [])


def test_a_folder_is_downloaded_and_then_removed(bucket):
    bucket.put("data/obs/arm.npy", b"arm")
    bucket.put("data/obs/", b"")  # the marker by which a web console makes a folder
    with on_disk(bucket.path / "data") as copy:
        assert {str(path.relative_to(copy)) for path in copy.rglob("*")} == {"obs", "obs/arm.npy"}
    assert not copy.exists()


@pytest.fixture
def metadata_requests(bucket, monkeypatch):
    """The metadata address is this server, which has no role to give."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.path)
            self.send_error(404)

        do_PUT = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield seen
        server.shutdown()


def test_credentials_come_from_the_usual_places_and_the_metadata_address_is_asked_only_on_request(
    root, metadata_requests, monkeypatch, tmp_path
):
    monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    with pytest.raises(UserError, match="has no credentials"):
        root.exists()
    (file := tmp_path / "keys").write_text(f"[lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
        patch.setenv("AWS_PROFILE", "lab")
        assert SECRET.encode() not in pickle.dumps(root.claim("claims", 1))  # as Ray sends it to each worker
    assert metadata_requests == []
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    with pytest.raises(UserError, match="has no credentials"):
        root.exists()
    assert metadata_requests


@pytest.mark.parametrize(
    ("variables", "bucket_name", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, None, "SignatureDoesNotMatch"),
        ({}, "no-such-bucket", "NoSuchBucket"),
        ({"AWS_PROFILE": "absent"}, None, r"profile \(absent\) could not be found"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:1"}, None, "Invalid endpoint"),
    ],
)
def test_wrong_settings_are_refused_at_once(variables, bucket_name, message, bucket, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=message) as refusal:
        storage_at(f"s3://{bucket_name or bucket.name}/run").with_timeout(600).exists()
    assert "a-wrong-secret" not in str(refusal.value)


def test_credentials_that_may_only_read_are_refused_at_the_first_write(bucket, root):
    bucket.put("run/file", b"x")
    assert (root / "file").read_bytes() == b"x"

    def tamper(request, **_):
        request.headers["x-amz-meta-volery-write"] = "other"  # so the signature is wrong, which gives a 403 too

    root._client._connection.s3.meta.events.register("before-send.s3.PutObject", tamper)
    with pytest.raises(UserError, match="SignatureDoesNotMatch"):
        root.with_timeout(600).claim("claims", 1)


def test_a_new_segment_of_a_log_takes_two_requests(requests, root):
    claimed = root.claim("claims", 1).claim("log", 1)
    requests.clear()
    with contextlib.closing((claimed / "segment").appender(is_new=True)) as appender:
        appender.append(b"x", durable=True)
    assert requests == ["PutObject", "GetObject"]
