"""Starts `staffel` commands by forking a server that has already imported their modules.

Imports are most of what a process of the mesh costs. A forked command is still a process of its
own and a real child of its caller, so signals, process groups, pipes and exit statuses all work as
usual. It differs from a fresh interpreter in two ways: the system shows the server's command line
for it, and every module is loaded, torch included. Tests of those use `subprocess` itself.
"""

import atexit
import ctypes
import gc
import inspect
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path

_COMMAND_MODULES = (
    "staffel",
    "tests.fakes.command",
    "tests.fakes.interpreted",
    "tests.fakes.steady_drafts",
)
_PRELOADED = (
    "alembic.command",
    "huggingface_hub._snapshot_download",
    "rich.progress",
    "staffel_cli.launcher.checks",
    "staffel_cli.launcher.supervisor",
    "staffel_cli.main",
    "staffel_services.cache_index.service",
    "staffel_services.capacity_monitor.service",
    "staffel_services.decode.service",
    "staffel_services.kv_transfer.service",
    "staffel_services.prefill.service",
    "staffel_services.router.service",
    "tests.fakes.runner",
)
_PR_SET_CHILD_SUBREAPER = 36
_PIPES = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"
_MAX_REQUEST_BYTES = 1 << 20
_EXECUTE_CHILD = inspect.signature(subprocess.Popen._execute_child)

_lock = threading.Lock()
_own_server = None  # in a forked launcher, the connection to the server of its services


class Popen(subprocess.Popen):
    """Forks a `staffel` command on Linux, and starts anything else as `subprocess.Popen` does."""

    def _execute_child(self, *arguments):
        given = _EXECUTE_CHILD.bind(self, *arguments).arguments
        command = [str(part) for part in given["args"]]
        if sys.platform != "linux" or not _module_and_arguments(command):
            super()._execute_child(*arguments)
            return
        assert not any(given[name] for name in ("pass_fds", "start_new_session"))
        request = {
            "command": command,
            "cwd": str(given["cwd"] or Path.cwd()),
            "env": {name: str(value) for name, value in (given["env"] or os.environ).items()},
            "process_group": given["process_group"],
        }
        redirected = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        streams = [n if fd == -1 else fd for n, fd in enumerate(redirected)]
        self.pid = self._fork(request, streams, given["preexec_fn"])
        self._child_created = True
        self._close_pipe_fds(*(given[name] for name in _PIPES))

    def _fork(self, request, standard_streams, prepare):
        assert not prepare
        return _request_fork(request, standard_streams)


class _RankPopen(Popen):
    """In a forked worker, forks its other ranks from the worker, which has no threads yet."""

    def _fork(self, request, standard_streams, prepare):
        if pid := os.fork():
            return pid
        try:
            prepare()
            _apply_request(request, [os.dup(stream) for stream in standard_streams])
            os.closerange(3, 1024)
            import_module("staffel_services.worker.loading.rank_process")._followers.clear()
            _run_module(*_module_and_arguments(request["command"]))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)  # a rank never returns


def _run_module(module, *arguments):
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__")


def run(command, timeout=120, **options):
    """Run a command to its end, and capture its output as text."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with Popen(command, **pipes, **options) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def _module_and_arguments(command):
    """What follows `python -m`, or None if this is not a `staffel` command."""
    match [part for part in command if part != "-P"]:
        case [sys.executable, "-m", module, *arguments] if module in _COMMAND_MODULES:
            return module, *arguments
    return None


def _request_fork(request, standard_streams):
    with _lock, _adopting_orphans():
        connection = _own_server or _start_server()
        socket.send_fds(connection, [json.dumps(request).encode()], standard_streams)
        if not (pid := connection.recv(32)):
            raise RuntimeError("the fork server has ended")
    return int(pid)


@contextmanager
def _adopting_orphans():
    """The server forks twice, and the orphaned grandchild becomes this process's child."""
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


@cache
def _start_server():
    """Returns the connection to it. The server ends when that closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as m; m._main({theirs.fileno()})"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            cwd=Path(__file__).parents[2],
            pass_fds=[theirs.fileno()],
        )
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


def _main(descriptor):
    """The server's entry point. Each forked child goes on from `_serve` to run its command."""
    exit_status = 1

    @atexit.register  # first, so that it runs after all other handlers
    def exit_without_teardown():
        """Freeing every module would cost more than the rest of a short command."""
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_status)

    sys.path[0] = str(Path.cwd())  # since commands change directory
    gc.disable()
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()  # or each child's first collection would copy every page
    gc.enable()
    module, *arguments = _serve(socket.socket(fileno=descriptor))
    if arguments[0] == "up":
        # A process can adopt only its own descendants, so a launcher needs its own server.
        global _own_server
        _own_server, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            theirs.close()
            subprocess.Popen = Popen  # which asyncio uses too
        else:
            _own_server.close()
            module, *arguments = _serve(theirs)
    if arguments[0] in ("prefill", "decode"):
        subprocess.Popen = _RankPopen
    try:
        _run_module(module, *arguments)
        exit_status = 0
    except SystemExit as error:
        exit_status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise


def _serve(connection):
    """Fork for each request. Returns only in a child, with the module and arguments to run."""
    with connection, suppress(KeyboardInterrupt, ConnectionError):
        while (received := socket.recv_fds(connection, _MAX_REQUEST_BYTES, 3))[0]:
            request, streams = json.loads(received[0]), received[1]
            if (pid := _fork_orphan(request["process_group"])) == 0:
                _apply_request(request, streams)
                return _module_and_arguments(request["command"])
            for stream in streams:
                os.close(stream)
            connection.send(pid)
    os._exit(0)


def _fork_orphan(process_group):
    """Returns 0 in the orphan, and its id as bytes in the server once it has been adopted."""
    reader, writer = os.pipe()
    if parent := os.fork():
        os.close(writer)
        os.waitpid(parent, 0)
        with os.fdopen(reader, "rb", 0) as pipe:
            return pipe.read(32)
    if process_group != -1:
        os.setpgid(0, process_group)
    if orphan := os.fork():
        os.write(writer, b"%d" % orphan)
        os._exit(0)
    os.close(reader)
    os.close(writer)
    return 0


def _apply_request(request, standard_streams):
    for number, stream in enumerate(standard_streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.orig_argv = request["command"]  # with which a worker starts its other ranks
