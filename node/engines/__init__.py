"""Ways to run a model, behind the one interface in `node.engines.interface`."""
