"""A run's token and, if it listens beyond loopback, its self-signed certificate."""

import datetime
import hashlib
import secrets
import ssl
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from volery.common.address import Address
from volery.common.errors import UserError
from volery.common.storage import Storage
from volery.gateway.protocol import Token

_CERTIFICATE_START = "-----BEGIN CERTIFICATE-----"


@dataclass(frozen=True, repr=False)
class Credentials:
    """What the gateway needs to recognise clients, and to prove to them which run it is."""

    token: Token
    pem: bytes | None
    """The private key, and then the certificate."""

    @classmethod
    def read(cls, token_file: Storage, certificate: Storage) -> Self:
        try:
            token = Token.parse(token_file.read_bytes().decode())
            pem = certificate.read_bytes() if token.fingerprint else None
            if pem is not None and _fingerprint(pem) != token.fingerprint:
                raise ValueError(f"{certificate.name} is not its certificate")
        except (OSError, ValueError) as error:
            raise UserError(
                f"{token_file} cannot be used: {error}.\nDelete it to get a new one, and give that to the clients."
            ) from error
        return cls(token, pem)

    @classmethod
    def ensure(cls, token_file: Storage, certificate: Storage, address: Address) -> Self:
        """Makes what the folder lacks. A token lasts as long as its run, so that clients can come back after a kill."""
        token = cls.read(token_file, certificate).token if token_file.exists() else Token(secrets.token_hex(32), None)
        if not (address.is_loopback or token.fingerprint):
            certificate.write(pem := _new_certificate(), private=True)
            token = token._replace(fingerprint=_fingerprint(pem))
        token_file.write(f"{token.text}\n".encode(), private=True)
        return cls.read(token_file, certificate)

    def ssl_context(self) -> ssl.SSLContext | None:
        if self.pem is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with tempfile.NamedTemporaryFile() as file:  # ssl reads a key only from a path
            Path(file.name).write_bytes(self.pem)
            context.load_cert_chain(file.name)
        return context


def _fingerprint(pem: bytes) -> str:
    certificate = _CERTIFICATE_START + pem.decode().partition(_CERTIFICATE_START)[2]
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).hexdigest()


def _new_certificate() -> bytes:
    """Clients check only its fingerprint, so it names no host and never expires."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "volery")])
    valid = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *valid)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + builder.sign(key, hashes.SHA256()).public_bytes(pem)
