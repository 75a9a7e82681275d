"""A fork server that saves the tests' processes from importing PyTorch and MLflow, which takes five seconds each.

It imports those libraries once, and nothing of Windtunnel. In a test marked `preloaded`, sitecustomize.py sends it each
program that the test starts, directly or not: a command, DVC, a stage or torchrun. A fork then runs that program's real
code, with its arguments, environment, folder and standard streams.

The fork is not a child of the process that asked for it, and the libraries have not seen its environment when they were
imported. So a test about process trees, signals or start-up must not be marked, or must name the programs concerned in
WINDTUNNEL_TEST_AFRESH, one to a line. `--no-preload` ignores the mark.
"""

import atexit
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path

LIBRARIES = (
    *("torch", "torch._dynamo", "torch.distributed.run", "mlflow.pyfunc", "mlflow.store.tracking.sqlalchemy_store"),
    *("sklearn.datasets", "matplotlib.figure", "typer", "rich.progress", "dvc.cli.parser", "dvc.repo.experiments"),
    *("dvc_render", "networkx", "ruamel.yaml", "filelock", "tabulate", "jinja2", "matplotlib.backends.backend_agg"),
    *("mlflow.store.model_registry.sqlalchemy_store", "torchvision", "dvc.repo.experiments.queue.celery", "hydra"),
)


@contextmanager
def running():
    """Start the server, and yield the address of its socket."""
    with tempfile.TemporaryDirectory() as folder:  # pytest's folders are too long for a socket's address
        address = f"{folder}/socket"
        command = [sys.executable, "-P", __file__, address]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            assert server.stdout.readline() == b"ready\n"
            yield address  # closing its input ends it, also when pytest is killed


class Request(socketserver.StreamRequestHandler):
    """Runs in a fork of the server. It forks again for the program, so that it can report the exit status."""

    def handle(self):
        streams = socket.recv_fds(self.connection, 1, 3)[1]
        request = marshal.load(self.rfile)
        if (program := os.fork()) == 0:
            become(streams, **request)
            os._exit(run(request["arguments"]))
        for stream in streams:
            os.close(stream)
        self.wfile.write(b"%d\n" % program)
        threading.Thread(target=self.kill_when_abandoned, args=[program], daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(program, 0)[1])
        with suppress(BrokenPipeError):
            self.wfile.write(b"%d\n" % status)

    def kill_when_abandoned(self, program):
        with suppress(OSError):
            self.connection.recv(1)
            os.kill(program, signal.SIGKILL)


def become(streams, arguments, environment, folder, path, cores):
    """Take on the state of the process that asked."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.sched_setaffinity(0, cores)
    sys.path[:] = path
    if not environment.get("PYTHONSAFEPATH"):
        sys.path.insert(0, folder if arguments[0] == "-m" else str(Path(arguments[0]).absolute().parent))
    sys.modules["torch"].set_num_threads(int(environment["OMP_NUM_THREADS"]))


def run(arguments):
    """Do what `python ARGUMENTS` does, but for unloading the libraries. Return the exit status."""
    status = 0
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(str(Path(arguments[0]).absolute()), run_name="__main__")
    except SystemExit as ending:
        status = ending.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return status


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    def service_actions(self):
        super().service_actions()
        if select.select([sys.stdin], [], [], 0)[0]:
            os._exit(0)


if __name__ == "__main__":
    gc.disable()
    for library in LIBRARIES:
        importlib.import_module(library)
    sys.modules["sqlalchemy.orm"].configure_mappers()  # or each fork that opens MLflow's database would
    for finalizer in weakref.finalize._registry:  # or each fork would unregister PyTorch's operators at its exit
        finalizer.atexit = False
    gc.freeze()
    gc.enable()
    with Server(sys.argv[1], Request) as server:
        print("ready", flush=True)
        server.serve_forever(poll_interval=0.1)
