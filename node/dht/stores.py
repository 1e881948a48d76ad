"""What this node keeps for the DHT: only checked records, and a bounded number of them.

The library would keep 50,000 records of 1 MB each, and a topic's first 20 providers for two days,
so that the runs of last week would shut out today's.
"""

import logging
from typing import Any

from libp2p.kad_dht import provider_store
from libp2p.kad_dht.common import BUCKET_SIZE
from libp2p.kad_dht.kad_dht import KadDHT
from libp2p.peer.peerinfo import PeerInfo
from libp2p.records.validator import Validator

from node.bounded import keep_newest
from node.dht.entries import sequence_of
from node.errors import Refused

# The stalest give way, so a flood can push good records out until they are announced again.
MAX_RECORDS = 4096
MAX_TOPICS = 1024
_MAX_PROVIDER_ADDRESSES = 4

# Providers announce themselves again every two minutes.
vars(provider_store)["PROVIDER_RECORD_EXPIRATION_INTERVAL"] = 15 * 60

log = logging.getLogger(__name__)


class Records(Validator):
    """Has the library check and compare records as `node.dht.entries` says."""

    def validate(self, key: str, value: bytes) -> None:
        try:
            sequence_of(key, value)
        except Refused as refusal:
            log.debug("refused a DHT record: %s", refusal)
            raise

    def select(self, key: str, values: list[bytes]) -> int:
        # On a tie the last wins, so that storing a record again renews it.
        return max(range(len(values)), key=lambda index: (sequence_of(key, values[index]), index))


def bound_stores(kademlia: KadDHT) -> None:
    """What was renewed longest ago gives way."""
    values, providers = kademlia.value_store, kademlia.provider_store
    put_record, add_provider = values.put_record, providers.add_provider

    def put(key: bytes, record: Any) -> None:
        _make_room(values.store, key, MAX_RECORDS)
        # Its other fields are unchecked, and could hold anything.
        put_record(key, type(record)(key=key, value=record.value))

    def add(key: bytes, provider: PeerInfo) -> None:
        listed = providers.providers.get(key, {})
        _make_room(providers.providers, key, MAX_TOPICS)
        _make_room(listed, str(provider.peer_id), BUCKET_SIZE)
        providers.providers[key] = listed
        short = [each for each in provider.addrs if len(each.to_bytes()) < 300]
        add_provider(key, PeerInfo(provider.peer_id, short[:_MAX_PROVIDER_ADDRESSES]))

    vars(values)["put_record"] = put
    vars(providers)["add_provider"] = add


def _make_room(table: dict[Any, Any], key: object, limit: int) -> None:
    table.pop(key, None)
    keep_newest(table, limit - 1)
