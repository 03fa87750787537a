import random

import torch

from banyan_kernel.slots import Trees


def skips_for(parents):
    """The skips of the root and of the nodes with these parents."""
    above = [set()]
    for parent in parents:
        above.append(above[parent] | {parent})
    return [sum(1 << node - other for other in set(range(node)) - own) for node, own in enumerate(above)]


def random_trees(slots, nodes, vocab, device):
    draw = random.Random(0)
    tokens = [draw.choices(range(vocab), k=nodes) for _ in range(slots)]
    skips = [skips_for([draw.choice([n - 1, draw.randrange(n)]) for n in range(1, nodes)]) for _ in range(slots)]
    return Trees(torch.tensor(tokens, dtype=torch.int32, device=device), torch.tensor(skips, device=device))
