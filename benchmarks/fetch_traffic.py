"""Every byte on the link during a `fetch` of one demo step, beside its entropy. Needs root.

    .venv/bin/python benchmarks/demo_checkpoints.py DIR
    .venv/bin/python benchmarks/fetch_traffic.py DIR/step_5 DIR/step_6

Both directions count, with the DHT, TLS and the packets' headers.
"""

import shutil
import sys
from pathlib import Path

import smoke
from delta_codec import entropy_bytes, made_up_steps, shards
from lab import open_lab, read

if __name__ == "__main__":
    old, new = made_up_steps() if smoke.IS_ON else map(Path, sys.argv[1:])
    used = []
    with open_lab(2) as lab:
        source = lab.folder / "source"
        source.mkdir()
        publisher, fetch = lab.publish(source)
        for step, folder in enumerate((old, new)):
            (shutil.copytree(folder, source / f"step_{step}") / "stable").touch()
            size = read(publisher)["size"]
            before = sum(lab.traffic(2))
            assert fetch(2, step).wait() == 0, lab.log(2)
            used.append(sum(lab.traffic(2)) - before)
    bound = entropy_bytes(shards(old), shards(new))
    print(f"checkpoint {size / 1e6:.1f} MB, first fetch {used[0] / 1e6:.1f} MB")
    print(f"next step {used[1] / 1e6:.2f} MB, entropy {bound / 1e6:.2f} MB: {used[1] / bound:.3f}")
