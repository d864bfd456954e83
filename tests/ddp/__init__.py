"""Cases that run on two processes. Each ``case_*(folder)`` here runs on both ranks and asserts for itself."""

import torch.distributed as dist


def gather(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values
