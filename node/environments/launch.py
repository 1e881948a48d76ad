"""What is given to `Child`. Only the child calls it, so only the child imports users' code."""

from typing import TYPE_CHECKING

from node.rewards.plugins import Plugin

if TYPE_CHECKING:
    from node.environments.host import EnvHost


def start_host(plugin: Plugin, options: str, descriptor: int) -> "EnvHost":
    from node.environments.host import EnvHost

    return EnvHost(plugin, options, descriptor)
