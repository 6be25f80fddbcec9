"""A real S3 server on loopback, with made-up keys."""

import contextlib
import os
import secrets
import subprocess

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from processes import free_port, require_program, wait_until
from relay import Relay

from volery.common.locations import locate

KEY, SECRET = "made-up-key-id", "made-up-secret-for-tests"
SERVER_VARIABLES = {
    "MINIO_ROOT_USER": KEY,
    "MINIO_ROOT_PASSWORD": SECRET,
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
}


def client_variables(address):
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": f"http://{address}",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": "http://127.0.0.1:9",  # so that even a fault asks nobody
        "NO_PROXY": "*",
    }


class S3Server:
    def __init__(self, folder, host="127.0.0.1", port=None):
        require_program("minio")
        self.port = port or free_port()
        self.address = f"{host}:{self.port}"
        command = [
            "minio",
            "server",
            "--quiet",
            "--address",
            self.address,
            "--certs-dir",
            folder / "certs",
            folder / "data",
        ]
        self.process = subprocess.Popen(command, env=os.environ | SERVER_VARIABLES, stdout=subprocess.DEVNULL)
        self.s3 = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://{self.address}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="standard"),
        )
        wait_until(self._answers, "the S3 server answers")

    def new_bucket(self):
        self.s3.create_bucket(Bucket=(name := f"bucket-{secrets.token_hex(4)}"))
        return Bucket(self, name)

    def objects(self, bucket):
        """Each one's size, by its key."""
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "the S3 server has ended"
        with contextlib.suppress(BotoCoreError, ClientError):
            return self.s3.list_buckets()


class Bucket:
    """Volery reaches it through `relay`. These methods go straight to the server, and not through Volery."""

    def __init__(self, server, name):
        self._server, self.name, self.path = server, name, locate(f"s3://{name}")
        self.relay = Relay(server.port)
        self.variables = client_variables(self.relay.address)

    def keys(self):
        return list(self._server.objects(self.name))

    def contents(self):
        return {key: self._server.s3.get_object(Bucket=self.name, Key=key)["Body"].read() for key in self.keys()}

    def unfinished_uploads(self):
        return self._server.s3.list_multipart_uploads(Bucket=self.name).get("Uploads", [])

    def put(self, key, data):
        self._server.s3.put_object(Bucket=self.name, Key=key, Body=data)

    def remove(self, key):
        self._server.s3.delete_object(Bucket=self.name, Key=key)

    def upload(self, folder, prefix):
        for path in filter(os.path.isfile, folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def download(self, prefix, folder):
        for key, data in self.contents().items():
            if key.startswith(f"{prefix}/"):
                (path := folder / key.removeprefix(f"{prefix}/")).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)

    def close(self):
        self.relay.close()
