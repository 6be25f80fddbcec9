"""Requests to one bucket: credentials, conditions, retries, and the errors that they become."""

import base64
import contextlib
import functools
import hashlib
import io
import itertools
import logging
import math
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import IO, Any, TypeVar

from volery.common.errors import UserError
from volery.common.secrets import redacted, register_secrets
from volery.common.storage import StorageUnavailable
from volery.common.user_code import import_module

T = TypeVar("T")

_CONNECT_SECONDS, _SILENCE_SECONDS = 5.0, 15.0
_FIRST_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.05, 2.0
_WARN_EVERY_SECONDS, _GIVEN_UP_SECONDS, _FORGET_SECONDS = 30.0, 5.0, 60.0
_MAX_PUT_BYTES = 256 << 20
"""A larger object is uploaded in pieces of this size."""
_MAX_DELETES = 1_000
_WRITE_ID = "volery-write"
_TEMPORARY_STATUSES = 408, 409, 429
_UNMET = "PreconditionFailed", "NoSuchKey", "NoSuchUpload"
"""The errors of a write whose condition does not hold."""
_HINTS = {
    "WRONG_VERSION_NUMBER": "Try http:// in AWS_ENDPOINT_URL",
    "SSL validation failed": "For your own certificate, AWS_CA_BUNDLE must name its file",
    "Invalid endpoint": "AWS_ENDPOINT_URL must start with https:// or http://",
}
_MAX_CONFLICTS = 20

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ObjectInfo:
    """One object in a listing."""

    key: str
    size: int
    etag: str
    modified: float
    """By the server's clock."""


@dataclass
class Listing:
    """The objects and folders whose keys start with some text."""

    objects: list[ObjectInfo] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    clock_offset: float = 0.0
    """How many seconds this machine's clock is ahead of the server's, to within a second."""


class Connection:
    """This process's client for one bucket, and what it knows of an outage."""

    def __init__(self, bucket: str) -> None:
        self.retries = True
        self._bucket = bucket
        self._open()
        self._name = f"s3://{bucket} at {redacted(self.s3.meta.endpoint_url)}"
        self._allowed: set[str] = set()  # the operations that have worked
        self._failing_since: float | None = None
        self._failed_at = self._warned_at = -math.inf
        self._cause = ""

    @property
    def outage(self) -> str | None:
        return None if self._failing_since is None else self._cause

    def retrying(self, request: Callable[[], T], timeout_seconds: float) -> T:
        """Once the bucket has been away for longer than that, requests fail at once, so that a run can end."""
        from botocore import exceptions

        if time.monotonic() - self._failed_at > _FORGET_SECONDS:
            self._failing_since = None
        since, pause = self._failing_since, _FIRST_PAUSE_SECONDS
        if since is not None and time.monotonic() - self._failed_at < _GIVEN_UP_SECONDS:
            self._give_up_after(since, timeout_seconds)
        for attempt in itertools.count():
            started = time.monotonic()
            try:
                result = request()
                break
            except (exceptions.BotoCoreError, exceptions.ClientError) as error:
                self._refuse_unless_temporary(error)
                if isinstance(error, exceptions.ClientError) and _status(error) in (400, 403):
                    with contextlib.suppress(UserError):
                        self._open()  # which reads the files again, in case they have newer credentials
                since = min(started if since is None else since, started)
                self._note_failure(since, _describe(error), is_repeated=attempt > 0)
            self._give_up_after(since, timeout_seconds)
            time.sleep(pause)
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)
        if self._failing_since is not None and self._warned_at >= self._failing_since:
            self._failing_since = None  # first, as the message may be appended to a file in this bucket
            logger.info("%s answers again", self._name)
        self._failing_since = None
        return result

    def _open(self) -> None:
        self.s3 = _new_client(self._bucket)
        self.s3.meta.events.register("after-call.s3", self._note_reply)

    def _note_reply(self, http_response: Any, parsed: Any, model: Any, **_: object) -> None:
        if http_response.status_code < 300 and not parsed.get("Errors"):  # a refused deletion has the status 200
            self._allowed.add(model.name)

    def _note_failure(self, since: float, cause: str, is_repeated: bool) -> None:
        now = self._failed_at = time.monotonic()
        self._failing_since, self._cause = min(since, self._failing_since or since), cause
        if is_repeated and now - self._warned_at >= _WARN_EVERY_SECONDS and self._allowed:
            self._warned_at = now
            logger.warning("waiting for %s: %s", self._name, cause)

    def _give_up_after(self, since: float, timeout_seconds: float) -> None:
        if self._failed_at - since >= timeout_seconds or not self.retries:
            raise StorageUnavailable(f"{_this_machine()} cannot use {self._name}: {self._cause}.")

    def _refuse_unless_temporary(self, error: Exception) -> None:
        """Only the store's own refusal is final, and only of what has never worked: credentials may be renewed."""
        from botocore import exceptions

        if isinstance(error, exceptions.ClientError):
            is_temporary = (status := _status(error)) in _TEMPORARY_STATUSES or (status >= 500 and status != 501)
            is_temporary |= error.operation_name in self._allowed or _code(error) == "RequestTimeout"
            is_temporary |= bool(self._allowed) and (_code(error).isdecimal() or "Token" in _code(error))
        else:
            is_temporary = not isinstance(error, exceptions.ParamValidationError)
            is_temporary &= bool(self._allowed) or not isinstance(error, exceptions.SSLError)
        if not is_temporary:
            cause = _describe(error)
            fix = "Create the bucket, or correct its name" if "NoSuchBucket" in cause else "Check the AWS settings"
            fix += ". The credentials must allow listing, reading, writing and deleting" * ("AccessDenied" in cause)
            raise UserError(f"{_this_machine()} cannot use {self._name}: {cause}.\n{fix}.") from None


@dataclass(frozen=True)
class BucketClient:
    """The requests that storage needs. Each is retried for `timeout_seconds`. It holds no credentials."""

    bucket: str
    timeout_seconds: float

    @property
    def outage(self) -> str | None:
        return self._connection.outage

    def set_retrying(self, retries: bool) -> None:
        """For every thread of this process."""
        self._connection.retries = retries

    def list(self, prefix: str, *, recursive: bool = False) -> Listing:
        listing, arguments = Listing(), dict[str, Any](Prefix=prefix)
        arguments |= {} if recursive else {"Delimiter": "/"}
        while True:
            page = self._request(lambda s3: _with("Name", s3.list_objects_v2(Bucket=self.bucket, **arguments)))
            for each in page.get("Contents", ()):
                listing.objects += [
                    ObjectInfo(each["Key"], each["Size"], each["ETag"], each["LastModified"].timestamp())
                ]
            listing.folders += [each["Prefix"].removesuffix("/") for each in page.get("CommonPrefixes", ())]
            if date := page["ResponseMetadata"]["HTTPHeaders"].get("date"):
                listing.clock_offset = time.time() - parsedate_to_datetime(date).timestamp()
            if not page.get("IsTruncated"):
                return listing
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def attempts(self, key: str) -> Iterator[int]:
        """For a loop that starts again when it finds that the object has changed."""
        yield from range(_MAX_CONFLICTS)
        raise StorageUnavailable(f"s3://{self.bucket}/{key} is never as the bucket's listing says it is.")

    def get(self, key: str) -> bytes | None:
        data: bytes | None = self._request(
            lambda s3: _with("ETag", s3.get_object(Bucket=self.bucket, Key=key))["Body"].read(), "NoSuchKey"
        )
        return data

    def put(self, key: str, data: bytes | IO[bytes], replacing: str | None) -> str | None:
        """Writes only if the object's ETag is `replacing` or, for None, if it is absent. Returns the new ETag."""
        stream, write_id = io.BytesIO(data) if isinstance(data, bytes) else data, secrets.token_hex(8)
        target = {"Bucket": self.bucket, "Key": key}
        condition = {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
        first = stream.read(_MAX_PUT_BYTES)
        if len(first) < _MAX_PUT_BYTES:
            reply = self._request(
                lambda s3: _with(
                    "ETag", s3.put_object(Body=first, Metadata={_WRITE_ID: write_id}, **target, **condition)
                ),
                *_UNMET,
            )
        else:
            pieces = itertools.chain([first], iter(lambda: stream.read(_MAX_PUT_BYTES), b""))
            reply = self._put_in_pieces(target, pieces, write_id, condition)
        # A retry fails its condition if the first attempt arrived, and only its answer was lost.
        if reply is None and (found := self._head(key)) and write_id in found["Metadata"].values():
            reply = found
        return str(reply["ETag"]) if reply else None

    def delete(self, keys: Iterable[str]) -> None:
        objects = [{"Key": key} for key in keys]
        for start in range(0, len(objects), _MAX_DELETES):
            self._request(functools.partial(self._delete_batch, objects[start : start + _MAX_DELETES]))

    def _delete_batch(self, objects: Any, s3: Any) -> None:
        from botocore.exceptions import ClientError

        if errors := s3.delete_objects(Bucket=self.bucket, Delete={"Objects": objects, "Quiet": True}).get("Errors"):
            status = 403 if errors[0].get("Code") == "AccessDenied" else 500
            raise ClientError({"Error": errors[0], "ResponseMetadata": {"HTTPStatusCode": status}}, "DeleteObjects")

    def _put_in_pieces(self, target: dict[str, str], pieces: Iterable[bytes], write_id: str, condition: Any) -> Any:
        upload = self._request(lambda s3: s3.create_multipart_upload(Metadata={_WRITE_ID: write_id}, **target))
        target, reply = target | {"UploadId": upload["UploadId"]}, None

        def send(number: int, piece: bytes) -> dict[str, Any]:
            sent = self._request(lambda s3: s3.upload_part(PartNumber=number, Body=piece, **target))
            return {"PartNumber": number, "ETag": sent["ETag"]}

        try:
            parts = {"Parts": list(itertools.starmap(send, enumerate(pieces, 1)))}
            reply = self._request(
                lambda s3: _with("ETag", s3.complete_multipart_upload(MultipartUpload=parts, **target, **condition)),
                *_UNMET,
            )
        finally:
            if reply is None:
                self._request(lambda s3: s3.abort_multipart_upload(**target), "NoSuchUpload")
        return reply

    def _head(self, key: str) -> Any:
        return self._request(lambda s3: s3.head_object(Bucket=self.bucket, Key=key), "404")

    def _request(self, call: Callable[[Any], Any], *expected: str) -> Any:
        """Returns None for a reply with one of the `expected` error codes. A status alone may be a proxy's."""
        connection = self._connection
        from botocore.exceptions import ClientError

        def attempt() -> Any:
            try:
                return call(connection.s3)
            except ClientError as error:
                if _code(error) not in expected:
                    raise
                return None

        return connection.retrying(attempt, self.timeout_seconds)

    @property
    def _connection(self) -> Connection:
        settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
        return _connect(self.bucket, os.getpid(), settings)


@functools.lru_cache(maxsize=16)
def _connect(bucket: str, _pid: int, _settings: object) -> Connection:
    """A forked process needs its own sockets, and a program may change its credentials."""
    return Connection(bucket)


def _new_client(bucket: str) -> Any:
    import_module("botocore", "an s3:// address")
    import botocore.session
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.handlers import add_expect_header

    config = Config(
        connect_timeout=_CONNECT_SECONDS,
        read_timeout=_SILENCE_SECONDS,
        retries={"total_max_attempts": 1},
        max_pool_connections=16,
        defaults_mode="standard",  # auto would ask the metadata address for the region
        request_checksum_calculation="when_required",  # many stores refuse the newer checksums. All take an MD5
        response_checksum_validation="when_required",
    )
    try:
        session = botocore.session.Session()
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
            session.get_component("credential_provider").remove("iam-role")
        if (credentials := session.get_credentials()) is None:
            raise UserError(
                f"{_this_machine()} has no credentials for s3://{bucket}.\n"
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or put them in ~/.aws/credentials. "
                "To use an EC2 instance's role, set AWS_EC2_METADATA_DISABLED=false."
            )
        register_secrets({"credentials": list(filter(None, credentials.get_frozen_credentials()[:3]))})
        client = session.create_client("s3", config=config)
    except (BotoCoreError, ClientError, ValueError) as error:
        raise UserError(f"the AWS settings of {_this_machine()} cannot be used: {_describe(error)}.") from None
    client.meta.events.unregister("before-call.s3", add_expect_header)  # which adds a round trip to each write
    for operation in "PutObject", "UploadPart", "DeleteObjects":
        client.meta.events.register(f"before-sign.s3.{operation}", _add_md5)
    return client


def _add_md5(request: Any, **_: object) -> None:
    body = request.data if isinstance(request.data, bytes) else request.data.getvalue()
    del request.headers["Content-MD5"]
    request.headers["Content-MD5"] = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()


def _with(key: str, reply: Any) -> Any:
    """A proxy's page may come with the status 200, and would pass for an empty listing or a stored object."""
    from botocore.exceptions import HTTPClientError

    if key not in reply:
        raise HTTPClientError(error=f"the reply has no {key}, so it is not from an S3 server")
    return reply


def _this_machine() -> str:
    """On a cluster, the message may be shown on another."""
    return f"the host {socket.gethostname()}"


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500))


def _code(error: Any) -> str:
    return str(error.response.get("Error", {}).get("Code"))


def _describe(error: Exception) -> str:
    """Without the request's URL, which says nothing more than the bucket's name."""
    from botocore.exceptions import ClientError

    if isinstance(error, ClientError):
        text = f"{error.response.get('Error', {}).get('Message')} ({_code(error)})".replace(". (", " (")
    else:
        text = str(error).partition(': "http')[0].partition(' "http')[0]
    text = str(redacted(re.sub(r" for https?://\S+", ":", text).rstrip(".")))[:300]
    return text + next((f". {hint}" for sign, hint in _HINTS.items() if sign in text), "")
