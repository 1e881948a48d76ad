import json
import threading

# It learns so slowly that it never runs out of signal.
PRIVATE = """
name = "endless"
model = "tiny"
steps = 100000
tasks = { source = "tiny", held_out = 0 }
sampling = { group_size = 8, max_tokens = 1 }
training = { groups_per_step = 4, learning_rate = 1e-6 }
"""
ENDLESS = f"{PRIVATE}pool.public = true\n"
EVALUATED = ENDLESS.replace("held_out = 0", "held_out = 20")


def drain(process):
    """The lines that a daemon prints, in a list that grows."""
    lines = []
    threading.Thread(
        target=lambda: [lines.append(each) for each in process.stdout], daemon=True
    ).start()
    return lines


def simulate(commands, *arguments):
    result = commands.run("sim", "run", *arguments, "--dir", "run", "--report", "report.json")
    assert result.returncode == 0, result.stderr
    for log in (commands.folder / "run" / "logs").iterdir():
        assert "Traceback" not in log.read_text()
    report = json.loads((commands.folder / "report.json").read_text())
    assert report["final_model"] in result.stdout
    for node in report["nodes"]:
        assert node["slashed"] == (node["behaviour"] not in ("honest", "faulty-gradients")), node
    return report
