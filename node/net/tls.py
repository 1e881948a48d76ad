"""A server's side of TLS.

Its certificate is self-made. Peers trust it by its hash in the node's signed record, not by name.
"""

import asyncio
import datetime
import socket
import ssl
from collections.abc import Callable
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from node.runtime.files import write_atomically

_HTTP = "http/1.1"

NewProtocol = Callable[[], asyncio.Protocol]


class TlsAcceptor:
    """Takes the connections to the HTTPS port. `accept` makes the protocol that answers one."""

    def __init__(self, context: ssl.SSLContext, certificate: str, accept: NewProtocol) -> None:
        self.context = context
        self.certificate = certificate
        self.accept = accept
        self._others: dict[str, NewProtocol] = {}

    def offer(self, name: str, accept: NewProtocol) -> None:
        """Speak another protocol than HTTP to the clients that ask for it by ALPN."""
        self._others[name] = accept
        self.context.set_alpn_protocols([*self._others, _HTTP])

    async def listen(self, end: socket.socket) -> asyncio.Server:
        return await asyncio.get_running_loop().create_server(
            lambda: _Switch(self._choose), sock=end, ssl=self.context, backlog=128
        )

    def _choose(self, name: str | None) -> asyncio.Protocol:
        return self._others.get(name or _HTTP, self.accept)()


class _Switch(asyncio.Protocol):
    """Hands a connection on, by what its TLS handshake has agreed."""

    def __init__(self, choose: Callable[[str | None], asyncio.Protocol]) -> None:
        self._choose = choose

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        protocol = self._choose(transport.get_extra_info("ssl_object").selected_alpn_protocol())
        transport.set_protocol(protocol)
        protocol.connection_made(transport)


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
    context.set_alpn_protocols([_HTTP])
    path = home / "certificate.pem"  # `ssl` loads keys only from files.
    write_atomically(path, secret + certificate.public_bytes(pem), mode=0o600, durable=False)
    try:
        context.load_cert_chain(path)
    finally:
        path.unlink()
    return context, certificate.fingerprint(hashes.SHA256()).hex()
