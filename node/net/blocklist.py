"""The peers that the user neither serves nor asks."""

import ipaddress
import re
from collections.abc import Collection

from node.errors import UserError


class Blocklist:
    """Keys, addresses and networks, as the user gave them."""

    def __init__(self, entries: Collection[str] = ()) -> None:
        self.keys = {each.lower() for each in entries if re.fullmatch("[0-9a-fA-F]{64}", each)}
        try:
            self._networks = [
                ipaddress.ip_network(each, strict=False)
                for each in entries
                if each.lower() not in self.keys
            ]
        except ValueError as error:
            raise UserError(f"--block takes a key, an IP address or a network: {error}") from error

    def has_address(self, host: str) -> bool:
        if not self._networks:
            return False
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return False
        return any(address in network for network in self._networks)
