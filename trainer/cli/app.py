"""`intellect-trainer`: the list of its commands."""

from node.cli.command import new_app, run_app
from node.cli.ledger import ledger_command
from node.cli.status import trainers_status
from trainer.cli.control import add_commands
from trainer.cli.models import evaluate, filter_tasks
from trainer.cli.results import export, runs
from trainer.cli.rollouts import rollouts
from trainer.cli.runs import publish, start
from trainer.cli.tasks import grade, tasks
from trainer.cli.template import init
from trainer.cli.tickets import invite, revoke, tickets
from trainer.cli.trying import try_config

app = new_app("Own a run: train with GRPO on the swarm's rollouts, and publish each policy.")


app.command()(init)
app.command("try")(try_config)
app.command()(start)
app.command("status")(trainers_status)
app.command()(invite)
app.command()(tickets)
app.command()(revoke)
app.command()(publish)
app.command()(tasks)
app.command()(grade)
app.command("filter")(filter_tasks)
app.command("eval")(evaluate)
app.command()(runs)
app.command()(rollouts)
app.command()(export)
app.command()(ledger_command("trainer"))
add_commands(app)


def main() -> None:
    run_app(app)
