"""`intellect-node`: the list of its commands."""

from node.cli.command import new_app, run_app
from node.cli.doctor import doctor, runs
from node.cli.ledger import ledger_command
from node.cli.proof import calibrate, verify
from node.cli.status import status
from node.cli.volunteer import pause, resume
from node.cli.work import fetch, start
from node.compute.launch import StartCompute, start_compute

app = new_app("Lend this machine to a reinforcement-learning run.")


app.command()(start)
app.command()(fetch)
app.command()(status)
app.command()(pause)
app.command()(resume)
app.command()(runs)
app.command()(doctor)
app.command()(ledger_command("node"))
app.command()(verify)
app.command()(calibrate)


def main(compute: StartCompute = start_compute) -> None:
    run_app(app, obj=compute)
