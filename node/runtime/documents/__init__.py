"""Reading JSON and TOML files within limits. Start with `reading.py`.

`stored.py` reads the versioned files that a daemon wrote itself.
"""
