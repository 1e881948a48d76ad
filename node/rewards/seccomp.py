"""The system calls that sandboxed code may not make, as a BPF program for `bwrap --seccomp`.

Limits on memory hold for one process, so the code gets no second process, and none of the kinds of
memory that lie outside a process. Threads are allowed: solutions use them for a deeper stack.
"""

import errno
import platform
import struct

# For each machine: its audit architecture, the number of `clone`, and those that are refused:
# fork and vfork where they exist, shmget, semget, msgget, memfd_create, socket, socketpair, ptrace,
# mq_open, add_key, keyctl and bpf.
_MACHINES = {
    "x86_64": (0xC000003E, 56, (57, 58, 29, 64, 68, 319, 41, 53, 101, 240, 248, 250, 321)),
    "aarch64": (0xC00000B7, 220, (194, 190, 186, 279, 198, 199, 117, 180, 217, 219, 280)),
}
# io_uring, clone3 and all that is newer look absent, so libc falls back to calls that are seen.
_FIRST_NEW_CALL = 424
_CLONE_THREAD = 0x10000
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _FAIL, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16


def seccomp_program() -> bytes | None:
    """None on a machine whose calls are not listed here."""
    if platform.machine() not in _MACHINES:
        return None
    architecture, clone, refused = _MACHINES[platform.machine()]

    def load(offset: int) -> bytes:
        return struct.pack("HBBI", _LOAD, 0, 0, offset)

    def answer(result: int) -> bytes:
        return struct.pack("HBBI", _RETURN, 0, 0, result)

    def when(test: int, value: int, then: bytes) -> bytes:
        return struct.pack("HBBI", test, 0, len(then) // 8, value) + then

    allow, refuse = answer(_ALLOW), answer(_FAIL | errno.EPERM)
    threads_only = load(_FIRST_ARGUMENT) + when(_IF_ANY_BIT, _CLONE_THREAD, allow) + refuse
    rules = [
        load(_NUMBER),
        when(_IF_AT_LEAST, _FIRST_NEW_CALL, answer(_FAIL | errno.ENOSYS)),
        *(when(_IF_EQUAL, number, refuse) for number in refused),
        when(_IF_EQUAL, clone, threads_only),
        allow,
    ]
    return load(_ARCHITECTURE) + when(_IF_EQUAL, architecture, b"".join(rules)) + answer(_KILL)
