"""New processes that skip the seconds it takes to import torch.

They are forked from a server that has imported it and has run nothing, so they share no state
with the test. Their environment is the test's.
"""

import gc
import multiprocessing
import os
import socket
from multiprocessing.context import ForkServerProcess

TIMEOUT = 600

multiprocessing.set_forkserver_preload(
    [
        "torch._dynamo",  # every optimizer imports it
        "torch.distributed.run",
        "trimnorm.cli",
        "trimnorm.study.sweep",
        "numba",
        "pytest",
    ]
)


class Process(ForkServerProcess):
    def start(self):
        self.environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        super().start()

    def run(self):
        gc.freeze()  # collecting would copy every page that it shares with the server
        os.environ.clear()
        os.environ.update(self.environment)
        super().run()


def run_ranks(function, count, *arguments):
    """Call `function(rank, *arguments)` in `count` processes, which must all succeed."""
    processes = [Process(target=function, args=(rank, *arguments)) for rank in range(count)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(TIMEOUT)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
