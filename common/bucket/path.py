"""An address in a bucket."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from volery.common.errors import UserError

_BUCKET_NAME = re.compile(r"[A-Za-z0-9][\w.-]{1,254}", re.ASCII)
_MAX_KEY_BYTES = 800  # S3 allows 1,024, and a run's files need the rest


@dataclass(frozen=True, order=True)
class BucketPath:
    """s3://BUCKET/KEY, with those methods of a `Path` that touch no file."""

    bucket: str
    key: str = ""
    """Without a slash at either end."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """`text` starts with s3: and any number of slashes, as a `Path` makes one of the two."""
        bucket, *names = [name for name in text.partition(":")[2].split("/") if name not in ("", ".")] or [""]
        if "@" in text and ":" in bucket:
            raise UserError("a bucket's address cannot hold a login.\nUse AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
        if not _BUCKET_NAME.fullmatch(bucket):
            raise UserError(f"{text} names no bucket. Write s3://BUCKET/PATH, and give a server in AWS_ENDPOINT_URL.")
        key = "/".join(names)
        if ".." in names or not key.isprintable() or len(key.encode()) > _MAX_KEY_BYTES:
            raise UserError(
                f"{text!r:.100} must be printable text of at most {_MAX_KEY_BYTES} bytes, with no .. in it."
            )
        return cls(bucket, key)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str | PurePosixPath) -> Self:
        return type(self)(self.bucket, str(PurePosixPath("/", self.key, name))[1:])

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def parent(self) -> Self:
        return type(self)(self.bucket, self.key.rpartition("/")[0])

    @property
    def parents(self) -> list[Self]:
        return [self.parent, *self.parent.parents] if self.key else []

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.stem + suffix)

    def resolve(self) -> Self:
        """A bucket has no links and no working directory."""
        return self
