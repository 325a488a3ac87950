"""TLS certificates for the coordinator, and private keys for a bank."""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from dpxfin.releases.signing import PublicKeys, encode_public_key

CERTIFICATE_LIFETIME = timedelta(days=730)
_MAX_CLOCK_SKEW = timedelta(days=1)


@dataclass(frozen=True)
class Certificates:
    """PEM files for TLS. The authority's private key is discarded, so it cannot certify another server.

    Attributes:
        ca_certificate: Self-signed certificate of the consortium's certificate authority.
        server_certificate: The coordinator's certificate.
        server_key: The coordinator's private key.
    """

    ca_certificate: bytes
    server_certificate: bytes
    server_key: bytes


@dataclass(frozen=True)
class BankKeys:
    """A bank's key pairs.

    Attributes:
        signing_key: Ed25519 private key for signatures, in PKCS #8.
        node_key: ECDSA private key in OpenSSH format, which Flower's node authentication requires.
        public_keys: The public halves of both.
    """

    signing_key: bytes
    node_key: bytes
    public_keys: PublicKeys


def generate_certificates(host: str) -> Certificates:
    """Return a new certificate authority and a server certificate that is valid for `host` only."""
    ca_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    issuer, server = (x509.Name.from_rfc4514_string(f"CN=dpxfin {role}") for role in ("consortium", "coordinator"))
    now = datetime.now(UTC)

    def sign_certificate(subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        start, end = now - _MAX_CLOCK_SKEW, now + CERTIFICATE_LIFETIME
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), start, end)
        subject_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
        for extension in (*extensions, subject_id, issuer_id):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(ca_key, SHA256()).public_bytes(Encoding.PEM)

    key_cert_sign_only = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
    server_auth = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return Certificates(
        sign_certificate(issuer, ca_key, x509.BasicConstraints(ca=True, path_length=0), key_cert_sign_only),
        sign_certificate(server, server_key, x509.SubjectAlternativeName([_parse_host(host)]), server_auth),
        server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def generate_bank_keys(bank_name: str) -> BankKeys:
    """Return new signing and node keys for the bank `bank_name`."""
    signing_key, node_key = ed25519.Ed25519PrivateKey.generate(), ec.generate_private_key(ec.SECP256R1())
    public_node_key = node_key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    return BankKeys(
        signing_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
        node_key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
        PublicKeys(name=bank_name, signing_key=encode_public_key(signing_key), node_key=public_node_key),
    )


def _parse_host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
