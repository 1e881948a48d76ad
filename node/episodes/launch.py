"""What is given to `Child`. Only the child calls it, so only the child imports users' code."""

from typing import TYPE_CHECKING

from node.rewards.plugins import Plugin

if TYPE_CHECKING:
    from node.episodes.host import Host


def start_host(plugin: Plugin, options: str, descriptor: int) -> "Host":
    from node.episodes.host import Host

    return Host(plugin, options, descriptor)
