"""`intellect-trainer`, with a file for each group of commands. `app.py` lists them."""
