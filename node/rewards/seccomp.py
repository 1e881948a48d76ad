"""The system calls that sandboxed code may not make, as a BPF program for `bwrap --seccomp`.

Limits on memory hold for one process, so the code gets no second process, and none of the kinds of
memory that lie outside a process. Threads are allowed: solutions use them for a deeper stack.

Time in which the code is stopped or starved is not counted against it, so it may not bring that
about by itself.
"""

import errno
import platform
import signal
import struct
from typing import NamedTuple


class _Calls(NamedTuple):
    """A machine's audit architecture, and its numbers for some calls."""

    architecture: int
    clone: int
    fcntl: int
    #: fork and vfork where they exist, shmget, semget, msgget, memfd_create, socket, socketpair,
    #: ptrace, mq_open, add_key, keyctl and bpf.
    escaping: tuple[int, ...]
    #: timer_create, whose signal lies behind a pointer, sched_setscheduler and sched_setattr.
    stalling: tuple[int, ...]
    #: kill, tkill, rt_sigqueueinfo, tgkill and rt_tgsigqueueinfo, each with its signal's place.
    signalling: dict[int, int]


_MACHINES = {
    "x86_64": _Calls(
        architecture=0xC000003E,
        clone=56,
        fcntl=72,
        escaping=(57, 58, 29, 64, 68, 319, 41, 53, 101, 240, 248, 250, 321),
        stalling=(222, 144, 314),
        signalling={62: 1, 200: 1, 129: 1, 234: 2, 297: 2},
    ),
    "aarch64": _Calls(
        architecture=0xC00000B7,
        clone=220,
        fcntl=25,
        escaping=(194, 190, 186, 279, 198, 199, 117, 180, 217, 219, 280),
        stalling=(107, 119, 274),
        signalling={129: 1, 130: 1, 138: 1, 131: 2, 240: 2},
    ),
}
_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
# io_uring, clone3 and all that is newer look absent, so libc falls back to calls that are seen.
_FIRST_NEW_CALL = 424
_CLONE_THREAD = 0x10000
_CLONE_VFORK = 0x4000
_F_SETSIG = 10
# The instructions of BPF.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06
# What a program may return.
_ALLOW = 0x7FFF0000
_FAIL = 0x00050000
_KILL = 0x80000000
# The offsets in the kernel's `seccomp_data`.
_NUMBER = 0
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16


def seccomp_program() -> bytes | None:
    """None on a machine whose calls are not listed here."""
    if platform.machine() not in _MACHINES:
        return None
    calls = _MACHINES[platform.machine()]

    def load(offset: int) -> bytes:
        return struct.pack("HBBI", _LOAD, 0, 0, offset)

    def answer(result: int) -> bytes:
        return struct.pack("HBBI", _RETURN, 0, 0, result)

    def when(test: int, value: int, then: bytes) -> bytes:
        return struct.pack("HBBI", test, 0, len(then) // 8, value) + then

    allow = answer(_ALLOW)
    refuse = answer(_FAIL | errno.EPERM)

    def unless(argument: int, values: tuple[int, ...]) -> bytes:
        refusals = b"".join(when(_IF_EQUAL, each, refuse) for each in values)
        return load(_FIRST_ARGUMENT + 8 * argument) + refusals + allow

    threads_only = load(_FIRST_ARGUMENT) + when(_IF_ANY_BIT, _CLONE_VFORK, refuse)
    threads_only += when(_IF_ANY_BIT, _CLONE_THREAD, allow) + refuse
    rules = [
        load(_NUMBER),
        when(_IF_AT_LEAST, _FIRST_NEW_CALL, answer(_FAIL | errno.ENOSYS)),
        *(when(_IF_EQUAL, number, refuse) for number in (*calls.escaping, *calls.stalling)),
        *(when(_IF_EQUAL, n, unless(place, _STOPPING)) for n, place in calls.signalling.items()),
        when(_IF_EQUAL, calls.fcntl, unless(1, (_F_SETSIG,))),
        when(_IF_EQUAL, calls.clone, threads_only),
        allow,
    ]
    on_this_machine = when(_IF_EQUAL, calls.architecture, b"".join(rules))
    return load(_ARCHITECTURE) + on_this_machine + answer(_KILL)
