"""How the slots of a step are shared among the workers. Start with `scheduler.py`."""
