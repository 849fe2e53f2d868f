"""Pools of real gloo ranks that run test functions."""

import contextlib
import datetime
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "shardopt", "torch._dynamo", "torch.distributed.fsdp"])


def _serve(rank, size, store, connection, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{store}",
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=timeout),
    )
    while True:
        function, args, kwargs = connection.recv()
        try:
            connection.send((True, function(*args, **kwargs)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


class Pool:
    def __init__(self, size, timeout=120):
        self.directory = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = CONTEXT.Pipe()
            args = (rank, size, f"{self.directory.name}/store", theirs, timeout)
            self.processes.append(CONTEXT.Process(target=_serve, args=args, daemon=True))
            self.processes[-1].start()
            self.connections.append(ours)
            theirs.close()

    def replies(self, function, *args, **kwargs):
        """(rank, succeeded, result or traceback), as each rank finishes."""
        for connection in self.connections:
            connection.send((function, args, kwargs))
        waiting = list(self.connections)
        deadline = time.monotonic() + 400
        while waiting:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"{len(waiting)} ranks hang"
            for connection in ready:
                waiting.remove(connection)
                reply = (False, "the process died")
                with contextlib.suppress(EOFError):
                    reply = connection.recv()
                yield self.connections.index(connection), *reply

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.directory.cleanup()


_pools = {}


def run(size, function, *args, **kwargs):
    """Calls the function on `size` ranks, and returns what each returned."""
    if size not in _pools:
        _pools[size] = Pool(size)
    results = [None] * size
    try:
        for rank, succeeded, value in _pools[size].replies(function, *args, **kwargs):
            assert succeeded, f"rank {rank} of {size}:\n{value}"
            results[rank] = value
    except BaseException:
        _pools.pop(size).close()  # the others may be stuck in a collective
        raise
    return results
