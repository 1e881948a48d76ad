"""Discovery through libp2p's Kademlia DHT. No other package imports libp2p or trio."""
