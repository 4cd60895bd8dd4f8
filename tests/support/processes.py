"""Real processes for tests. They come from a server that has imported the libraries and done nothing else."""

import multiprocessing
import os
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
import torch

REPOSITORY = Path(__file__).parents[2]
# Runs a command in a network namespace that has only loopback.
ON_LOOPBACK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])
_SECONDS_TO_A_HANG = 240


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _serve(variables, sender, function, arguments):
    os.environ.update(variables, OMP_NUM_THREADS="1")  # or Lightning would share the cores out among the ranks
    torch.set_num_threads(1)
    try:
        sender.send((function(*arguments), None))
    except BaseException:
        sender.send((None, traceback.format_exc()))


class Job:
    """Calls a function in one new process for each rank."""

    def __init__(self, ranks, function, *arguments):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        self.processes, self._receivers = [], []
        for rank in range(ranks):
            variables = shared | {"LOCAL_RANK": str(rank), "NODE_RANK": "0", "WORLD_SIZE": str(ranks)}
            receiver, sender = _CONTEXT.Pipe(duplex=False)
            process = _CONTEXT.Process(
                target=_serve, args=(variables if ranks > 1 else {}, sender, function, arguments)
            )
            process.start()
            sender.close()
            self.processes.append(process)
            self._receivers.append(receiver)

    def results(self):
        """Each rank's return value, or None for one that was killed."""
        try:
            outcomes = list(map(_outcome, self._receivers))
            for process in self.processes:
                process.join(_SECONDS_TO_A_HANG)
        finally:
            self.kill()
        assert not any(error for _, error in outcomes), "\n".join(error or "" for _, error in outcomes)
        return [value for value, _ in outcomes]

    def kill(self):
        for process in filter(lambda process: process.is_alive(), self.processes):
            kill_tree(process.pid)
        for process in self.processes:
            process.join()


def _outcome(receiver):
    assert receiver.poll(_SECONDS_TO_A_HANG), "a rank hangs"
    with suppress(EOFError):
        return receiver.recv()
    return None, None


def on_ranks(function, *arguments, ranks=3):
    return Job(ranks, function, *arguments).results()


def as_a_node(function, *arguments):
    """NCCL accepts ranks on one card where each poses as a host of its own."""
    node = os.environ["LOCAL_RANK"]
    os.environ.update(NODE_RANK=node, LOCAL_RANK="0", NCCL_HOSTID=f"host{node}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    result = function(*arguments)
    # Lightning does this at exit, which these processes skip. The others would lose what NCCL has yet to send.
    torch.distributed.destroy_process_group()
    return result


def join_gloo():
    """Makes the default group in a process of `on_ranks`, and gives its rank."""
    torch.distributed.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]))
    return torch.distributed.get_rank()


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def start(*command, cwd=REPOSITORY, stdout=subprocess.PIPE, **variables):
    defaults = {"PYTHONPATH": os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")])}
    defaults |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    output = {"stdout": stdout, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), cwd=cwd, env=os.environ | defaults | variables, **output)


def finish(process, *, succeeds=True):
    """The output of a started command."""
    try:
        output = process.communicate(timeout=2 * _SECONDS_TO_A_HANG)[0]
    finally:
        if process.poll() is None:
            kill_tree(process.pid)
    assert (process.returncode == 0) == succeeds, output
    return output


def python(*arguments, succeeds=True, **options):
    return finish(start(sys.executable, *arguments, **options), succeeds=succeeds)
