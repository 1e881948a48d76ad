"""`intellect-node`, with a file for each group of commands. `app.py` lists them.

`command.py` and `options.py` are shared with the other programs.
"""
