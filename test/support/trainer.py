"""A trainer's side of a weight update, on torch alone: python trainer.py PORT FILE NAMES...

It makes its group as trainers for SGLang do, and broadcasts a safetensors file's tensors, in the order of the names.
"""

import os
import sys
from datetime import timedelta

from safetensors.torch import load_file
from torch.distributed import Backend, PrefixStore, broadcast, distributed_c10d, rendezvous

port, file, *names = sys.argv[1:]
name, timeout = "weight_update_group", timedelta(seconds=120)
size = int(os.environ.get("WORLD_SIZE", 2))
store, _, _ = next(rendezvous(f"tcp://127.0.0.1:{port}", 0, size, timeout=timeout))
group, _ = distributed_c10d._new_process_group_helper(
    size, 0, [], Backend("gloo"), PrefixStore(name, store), group_name=name, timeout=timeout
)
distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
tensors = load_file(file)
for tensor_name in names:
    broadcast(tensors[tensor_name], group=group, group_src=0)
sys.stdin.read()
