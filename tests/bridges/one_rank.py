"""A process group of this process alone."""

import contextlib
import os
from unittest import mock

import torch.distributed as dist


@contextlib.contextmanager
def one_rank():
    """Its store is in memory, and gloo listens on the loopback interface only."""
    local = dict(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    with mock.patch.dict(os.environ, local):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
