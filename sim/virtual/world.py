"""A plan's owner and machines on one virtual clock."""

import math
import random

from node.protocol.envelope import Key
from node.protocol.pool import HEARTBEAT_SECONDS
from sim.clock import Clock
from sim.virtual.machines import Surroundings, VirtualMachine
from sim.virtual.oracle import Oracle
from sim.virtual.owner import VirtualOwner
from sim.virtual.roles import VirtualValidator, VirtualWorker
from sim.virtual.spec import PoolPlan, Validators, Workers


class PoolWorld:
    def __init__(self, plan: PoolPlan, seed: int, beat_seconds: float = HEARTBEAT_SECONDS) -> None:
        self.plan, self.clock, self.rng, self.oracle = plan, Clock(), random.Random(seed), Oracle()
        rates = [each for each in (*plan.workers, *plan.validators) for _ in range(each.count)]
        keys = [self.new_key() for _ in rates]
        pairs = list(zip(keys, rates, strict=True))
        certified = {
            k.public for k, each in pairs if isinstance(each, Validators) and each.certified
        }
        self.owner = VirtualOwner(plan, self.clock, self.rng, certified, self.oracle)
        delta = 2 * plan.work.parameters * plan.work.delta_share
        broadcast = 8e-6 * delta * (plan.owner.copies or len(rates)) / plan.owner.megabits
        self.surroundings = Surroundings(
            plan, self.clock, self.rng, self.owner, self.oracle, broadcast, beat_seconds
        )
        self.machines: list[VirtualMachine] = [
            (VirtualWorker if isinstance(each, Workers) else VirtualValidator)(
                key, each, self.surroundings
            )
            for key, each in pairs
        ]

    def new_key(self) -> Key:
        return Key(self.rng.randbytes(32))

    def run(self, seconds: float = math.inf) -> None:
        self.owner.start()
        for machine in self.machines:
            machine.start()
        self.clock.run(until=lambda: self.owner.ending is not None or self.clock.now > seconds)
