"""Builds and tries a stranger's grammar in a child process, under limits on time and memory.

No bound on a schema's size bounds what llguidance does with it. If it overflows its stack or runs
away, only the child ends. A grammar that has passed there is safe to compile in the server.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from typing import IO

from llguidance import LLTokenizer

from lmcast.chat.reader import AnswerForm
from lmcast.errors import LmcastError, UsageError
from lmcast.runtime.grammars.answers import grammars_of
from lmcast.runtime.grammars.lark import matcher_of, require_sound
from lmcast.runtime.sampling import Sampling

MOST_SECONDS, MOST_BYTES = 2, 256 << 20

_STACK_BYTES = 4 << 20  # half of what a thread of the server has

# The children that have no work. There are as many in all as threads have ever asked at once.
_idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()


def tried_grammars_of(form: AnswerForm, sampling: Sampling) -> list[str]:
    """Return what `grammars_of` returns, once a child has tried them. Any thread may call it."""
    child = _idle_child()
    assert child.stdin and child.stdout
    try:
        pickle.dump((form, sampling), child.stdin)
        child.stdin.flush()
        reply: list[str] | str = pickle.load(child.stdout)
    except (EOFError, OSError):
        child.kill()
        child.communicate()
        if child.returncode >= 0:
            raise LmcastError("the process that compiles grammars could not be started") from None
        raise UsageError(
            f"the schema or grammar is too complex: compiling one may take at most {MOST_SECONDS} "
            f"seconds and {MOST_BYTES >> 20} MiB"
        ) from None
    _idle.put(child)
    if isinstance(reply, str):
        raise UsageError(reply)
    return reply


def _idle_child() -> subprocess.Popen[bytes]:
    with contextlib.suppress(queue.Empty):
        while (child := _idle.get_nowait()).poll() is not None:
            child.communicate()
        return child
    command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"]
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, env=variables, start_new_session=True, **pipes)  # type: ignore[call-overload,no-any-return]


def serve() -> None:
    """Answer the parent's requests until it closes the pipe, as it does by ending."""
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_answer, args=(sys.stdin.buffer, sys.stdout.buffer)).start()


def _answer(requests: IO[bytes], replies: IO[bytes]) -> None:
    vocabulary = LLTokenizer("byte")
    _limit_memory()
    while requests.peek(1):  # type: ignore[attr-defined]
        _limit_time(MOST_SECONDS)
        try:
            form, sampling = pickle.load(requests)
            reply: list[str] | str = grammars_of(form, sampling)
            for grammar in reply:
                (matcher := matcher_of(vocabulary, grammar)).compute_bitmask()
                require_sound(matcher, sampling)
        except UsageError as error:
            reply = str(error)
        except BaseException:  # too little memory, or a panic of llguidance's
            os.abort()
        _limit_time(0)
        pickle.dump(reply, replies)
        replies.flush()


def _limit_time(seconds: float) -> None:
    """Have the system end this process after so much more CPU time. 0 lifts the limit."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _limit_memory() -> None:
    if sys.platform == "linux":
        import resource

        import psutil

        most, hard = psutil.Process().memory_info().vms + MOST_BYTES, resource.RLIMIT_AS
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(hard, (most, most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
