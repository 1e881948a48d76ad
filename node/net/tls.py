"""A self-made certificate. Peers trust it by its hash in the node's signed record, not by name."""

import datetime
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from node.runtime.files import write_atomically

#: By ALPN, a connection to the HTTPS port that offers a link in place of making requests.
LINK_PROTOCOL = "intellect-link/1"


def new_certificate(home: Path) -> tuple[ssl.SSLContext, str]:
    """A server context and its certificate's SHA-256. Both last until the process ends."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "intellect-node")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(2020, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.set_alpn_protocols([LINK_PROTOCOL, "http/1.1"])
    path = home / "certificate.pem"  # `ssl` loads keys only from files.
    write_atomically(path, secret + certificate.public_bytes(pem), mode=0o600, durable=False)
    try:
        context.load_cert_chain(path)
    finally:
        path.unlink()
    return context, certificate.fingerprint(hashes.SHA256()).hex()
