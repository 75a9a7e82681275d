"""Hands a Python program of ours to the fork server (see server.py), and waits in its place.

Python imports this file at start-up in tests marked `preloaded`, which have its folder on PYTHONPATH.
In a program that is not handed over, it only makes the garbage collector run rarely, which shortens large imports.
"""

import atexit
import gc
import marshal
import os
import signal
import socket
import sys

MODULES = ("windtunnel", "mlflow")  # after `python -m`
SCRIPTS = ("bin/windtunnel", "bin/dvc")


def is_ours(arguments):
    if arguments[:1] == ["-m"]:
        return arguments[1].partition(".")[0] in MODULES
    program = arguments[0] if arguments else ""
    return program.endswith(SCRIPTS) or program.startswith("stages/") or "/benchmarks/" in program


def must_start_afresh(arguments):
    """A test of signals names the programs that have to be its real children, by parts of their command lines."""
    return any(part in " ".join(arguments) for part in os.environ.get("WINDTUNNEL_TEST_AFRESH", "").splitlines())


def run_in_fork_server(arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(os.environ["WINDTUNNEL_TEST_FORK_SERVER"])
    socket.send_fds(connection, [b"."], [0, 1, 2])
    request = {
        "arguments": arguments,
        "environment": dict(os.environ),
        "folder": os.getcwd(),  # noqa: PTH109 - importing pathlib would double this process's time
        "path": vars(sys)["path"],  # as `sys.path`, it would put this whole repository into each script's digest
        "cores": os.sched_getaffinity(0),
    }
    connection.sendall(marshal.dumps(request))
    replies = connection.makefile()
    fork = int(replies.readline())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: os.kill(fork, received))
    status = int(replies.readline())
    os._exit(status if status >= 0 else 128 - status)


if "WINDTUNNEL_TEST_FORK_SERVER" in os.environ and is_ours(sys.orig_argv[1:]) and not must_start_afresh(sys.orig_argv):
    try:
        run_in_fork_server(sys.orig_argv[1:])
    except Exception as error:  # Python would only print it, and then run the program a second time
        sys.exit(f"The tests' fork server failed: {error!r}")
gc.set_threshold(50_000)
atexit.register(gc.freeze)
if "WINDTUNNEL_TEST_FORK_SERVER" in os.environ and "windtunnel.launch.start" in sys.orig_argv:
    import torch._dynamo  # noqa: F401 - once, and not in each of the ranks that this torchrun forks
