"""The run's members: who is admitted, who is alive, and who is banned. No I/O."""

import hmac
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from node.errors import Refused
from node.protocol.envelope import NO_RUN, Signed
from node.protocol.peer import Hardware, Role
from node.protocol.pool import HEARTBEAT_SECONDS, Heartbeat, Invite
from node.protocol.run import MAX_BANNED, Run
from node.protocol.version import PROTOCOL, upgrade_needed
from trainer.config import PoolConfig
from trainer.pool.membership.admission_limits import AdmissionLimits
from trainer.pool.membership.member import Member
from trainer.pool.membership.practice import Practice
from trainer.pool.membership.trust import Trust

_DEAD_SECONDS = 3 * HEARTBEAT_SECONDS
# Other graders draw other prompts, so each change is a little choice of them.
_MAX_REINVITES = 8


class Pool:
    """The members of a run. A key is invited at its first heartbeat, if it `may_join`.

    Its salt is made from the owner's `secret`. So it is the same if the key is forgotten and comes
    back, and the groups that the key drew meanwhile are not taken for fraud.
    """

    def __init__(
        self,
        run: Signed[Run],
        secret: bytes,
        certified: Collection[str],
        rules: PoolConfig,
        clock: Callable[[], float],
        proven_after: int = 0,
        own: Collection[str] = (),
    ) -> None:
        self.members: dict[str, Member] = {}
        #: The keys whose members the database has yet to write, or to delete.
        self.edited: set[str] = set()
        #: The slashed keys, oldest first.
        self.banned: list[str] = []
        self._run = run
        self._secret = secret
        self._certified = set(certified)
        self._admitted = {*rules.invited, *rules.relays, *own}
        self._own = own
        self._rules = rules
        self._clock = clock
        self._proven_after = proven_after
        self._admission_limits = AdmissionLimits(rules.max_per_subnet, self.is_alive, self._forget)
        self._bans = 0

    def hear(self, heartbeat: Signed[Heartbeat], subnet: str = "") -> Member:
        key, body = heartbeat.signer, heartbeat.body
        self._check_fit(key, body)
        member = self.members.get(key)
        if member is None:
            self._admission_limits.take(key, subnet, whether_or_not_full=key in self._certified)
            invite = Invite(key, self._salt(key), self._graders_for(body), key in self._certified)
            member = self.members[key] = Member(invite, body, self._clock(), subnet)
            member.practices = {body.setup: {}}
            member.has_been_ready = body.phase == "ready"
            self.edited.add(key)
        elif body.sequence < member.heartbeat.sequence and self.is_alive(key):
            # Once that one is dead, a home that was restored from a backup gets back in.
            raise Refused(
                "replayed", "a newer heartbeat of this key has arrived; is it running twice?"
            )
        elif body.sequence != member.heartbeat.sequence:
            if not self.goes_unchecked(key):
                member.take_setup(body)
            self._reinvite(member, body)
            self._admission_limits.take(
                key, member.subnet, whether_or_not_full=member.invite.certified
            )
            if body.sequence < member.heartbeat.sequence:
                member.last_requests = dict.fromkeys(member.last_requests, body.sequence)
            if body.phase != member.heartbeat.phase:
                self.edit(key).has_been_ready |= body.phase == "ready"
            member.heartbeat, member.last_seen = body, self._clock()
        return member

    def admit(self, key: str, is_certified: bool = False) -> bool:
        """Let in a key that has shown a ticket. Returns whether it is news."""
        is_news = key not in self._admitted or (is_certified and key not in self._certified)
        self._admitted.add(key)
        if is_certified:
            self._certified.add(key)
            if key in self.members and not self.members[key].invite.certified:
                self.edit(key).invite = replace(self.members[key].invite, certified=True)
        return is_news

    def enrol(self, key: str, name: str) -> None:
        """Gives a key that has sent no heartbeat a record, so that it can be banned."""
        if key not in self.members:
            silence = Heartbeat(0, name, (), (), Hardware(0, 0), "", protocol=PROTOCOL)
            invite = Invite(key, self._salt(key), (), certified=False)
            self.members[key] = Member(invite, silence, self._clock() - _DEAD_SECONDS, practices={})

    def may_join(self, key: str) -> bool:
        """A private run keeps the members that it has, unless the rules list who may be in it."""
        if key in self._admitted or key in self._certified:
            return True
        return not self._rules.invited and (self._rules.public or key in self.members)

    def check_may_join(self, key: str) -> None:
        if self.may_join(key):
            return
        if self._rules.public:
            raise Refused("not-invited", f"ask the run's owner to invite the key {key}")
        raise Refused(
            "ticket", "this run is private; ask its owner for a ticket, and pass --ticket"
        )

    def edit(self, key: str) -> Member:
        """A member whose counts, receipts or trust the caller will change."""
        self.edited.add(key)
        return self.members[key]

    def take_back(self, members: Iterable[Member]) -> None:
        """Restore members. Each has the time of three heartbeats to show that it is still there."""
        for member in members:
            key = member.invite.key
            if member.certified_by_order:
                self._certified.add(key)
            member.invite = replace(member.invite, certified=key in self._certified)
            member.last_seen = self._clock()
            member.heartbeat = replace(member.heartbeat, hindrance="", progress=None)
            self.members[key] = member
            self._admission_limits.take(key, member.subnet, whether_or_not_full=True)
            self._bans = max(self._bans, member.ban_number)
        for member in sorted(self.members.values(), key=lambda each: each.ban_number):
            if member.slashed:
                self._list_ban(member, member.ban_number)

    def certify(self, key: str) -> None:
        member = self.edit(key)
        member.certified_by_order = True
        member.faulty_for = ""
        member.invite = replace(member.invite, certified=True)
        self._certified.add(key)

    def ban(self, key: str, reason: str) -> None:
        member = self.edit(key)
        member.slashed = reason
        self._list_ban(member, self._bans + 1)

    def pardon(self, key: str) -> None:
        """The key keeps its credit, and has to practise and to prove itself again."""
        member = self.edit(key)
        member.slashed = None
        member.evidence = None
        member.trust = Trust()
        member.practices = {}
        self.banned.remove(key)
        self._admission_limits.pardon(key)

    def invite_to_send(self, member: Member) -> Invite:
        """A slashed key's is never renewed, so it expires once the head stops listing the ban."""
        return replace(member.invite, bans=0 if member.slashed else self._bans)

    def visitors_invite(self, key: str) -> Invite:
        """Peers serve its holder. It draws no tasks, so it has no salt and no graders."""
        return Invite(key, NO_RUN, (), certified=False, bans=self._bans)

    @property
    def invites_from(self) -> int:
        unlisted = self.banned[-MAX_BANNED - 1 : -MAX_BANNED]
        return self.members[unlisted[0]].ban_number if unlisted else 0

    def in_good_standing(self, key: str) -> Member:
        member = self.members.get(key)
        if member is None:
            raise Refused("not-invited", "send a heartbeat first")
        self.check_may_join(key)
        if member.slashed:
            raise Refused("slashed", member.slashed)
        return member

    def take_request(self, key: str, sequence: int, kind: str) -> Member:
        """Check a request for work. A relay must not be able to make an old one again.

        Requests of different kinds are under way together, and may overtake each other.
        """
        member = self.in_good_standing(key)
        if sequence <= member.last_requests.get(kind, -1):
            raise Refused("replayed", "this request for work was made before")
        member.last_requests[kind] = sequence
        return member

    def is_alive(self, key: str) -> bool:
        member = self.members.get(key)
        return member is not None and self._clock() - member.last_seen < _DEAD_SECONDS

    def is_at_work(self, key: str, role: Role) -> bool:
        member = self.members.get(key)
        return (
            member is not None
            and role in member.heartbeat.roles
            and member.heartbeat.phase == "ready"
            and not member.slashed
            and self.is_alive(key)
        )

    def is_proven(self, key: str) -> bool:
        return self.goes_unchecked(key) or self.members[key].trust.passed >= self._proven_after

    def goes_unchecked(self, key: str) -> bool:
        """Whether its groups need no proofs, as those of certified keys and the owner's do."""
        return key in self._certified or key in self._own

    def practice(self, key: str, role: Role, setup: str | None = None) -> Practice | None:
        """By default with its present setup. Certified keys and the owner's own need none."""
        if self.goes_unchecked(key):
            return None
        member = self.members[key]
        return member.practice(role, member.heartbeat.setup if setup is None else setup)

    def practising(self, key: str, role: Role) -> Practice | None:
        """Its present setup's, unless it has passed."""
        practice = self.practice(key, role)
        return practice if practice and not practice.has_passed else None

    def workers(self) -> list[str]:
        at_work = (key for key in self.members if self.is_at_work(key, "inference"))
        return [key for key in at_work if self.members[key].invite.rewards]

    def certified_validators(self) -> list[Member]:
        """Those that are alive, and whose devices are sound."""
        alive = (self.members[key] for key in self._certified if self.is_at_work(key, "validator"))
        return [member for member in alive if not member.fault]

    def _check_fit(self, key: str, heartbeat: Heartbeat) -> None:
        if advice := upgrade_needed(heartbeat.protocol, PROTOCOL):
            raise Refused("upgrade", advice)
        self.check_may_join(key)
        lack = heartbeat.hardware.lacks(self._rules.needs)
        if (
            {"inference", "validator"} & set(heartbeat.roles)
            and heartbeat.phase != "declined"
            and lack
            and key not in self._certified
        ):
            raise Refused("hardware", lack)

    def _graders_for(self, heartbeat: Heartbeat) -> tuple[str, ...]:
        """A worker is given no tasks that none of the certified validators could check."""
        graders = [name for name in self._run.body.graders if name in heartbeat.rewards]
        if "inference" in heartbeat.roles and (validators := self.certified_validators()):
            checked = {name for each in validators for name in each.heartbeat.rewards}
            return tuple(name for name in graders if name in checked)
        return tuple(graders)

    def _reinvite(self, member: Member, heartbeat: Heartbeat) -> None:
        key, graders = member.invite.key, self._graders_for(heartbeat)
        if is_its_choice := set(heartbeat.rewards) != set(member.heartbeat.rewards):
            if member.reinvited == _MAX_REINVITES:
                raise Refused("changed", "this key has changed its graders too often")
            self.edit(key).reinvited += 1
        if graders != member.invite.rewards:
            self.edit(key).earlier_graders = None if is_its_choice else member.invite.rewards
            member.invite = replace(member.invite, rewards=graders)

    def _list_ban(self, member: Member, number: int) -> None:
        member.ban_number, self._bans = number, max(self._bans, number)
        self.banned.append(member.invite.key)
        self._admission_limits.ban(member.invite.key, member.subnet)

    def _forget(self, key: str) -> None:
        """Of a key that has lost its seat, only a record that is worth something is kept.

        That includes any key that has sent work, which may still await its verdict or its audit.
        """
        member = self.members[key]
        has_worked = member.submissions or member.verdicts
        has_history = has_worked or any(member.counts.values()) or member.ban_number
        if not (has_history or member.invite.certified or member.invite.salt != self._salt(key)):
            del self.members[key]
            self.edited.add(key)

    def _salt(self, key: str) -> str:
        return hmac.digest(self._secret, f"salt {self._run.digest} {key}".encode(), "sha256").hex()
