"""The DHT's entry point."""
