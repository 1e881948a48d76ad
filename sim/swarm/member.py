"""A daemon that ends with the simulator. Its arguments are PACKAGE BEHAVIOUR ARGUMENT..."""

import runpy
import sys
from functools import partial

from node.cli.app import main
from node.cli.command import stop_with_parent
from sim.cheats.launch import start_behaviour
from sim.cheats.practice import pass_practice_on

if __name__ == "__main__":
    package = sys.argv.pop(1)
    behaviour = sys.argv.pop(1)
    stop_with_parent()
    if package == "node":
        if behaviour != "honest":
            pass_practice_on()
        main(partial(start_behaviour, behaviour))
    else:
        runpy.run_module(package, run_name="__main__")
