"""What a disk, an editor or a stranger may leave in place of a JSON file."""

DEEP = "[" * 100_000 + "]" * 100_000

DAMAGE = {
    "empty": b"",
    "cut": b'{"version": 1, "sta',
    "zeros": bytes(100),
    "not text": b'{"version": 1, "run": "\xff", "reserved": "\xff"}',
    "another shape": b"[]",
    "deep": f'{{"x": {DEEP}, "version": 1}}'.encode(),
    "huge": b'{"version": 1}' + b" " * (2 << 20),
}
