"""Compiles the Triton kernels for a compute capability, at real models' sizes, without such a card.

Each line of output is a case, and the shared memory that its largest kernel takes.
"""

import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from banyan_kernel import tuning
from banyan_kernel.adapters import BAND, LoraBank
from banyan_kernel.attention.worklist import WorkList, WorkSize
from banyan_kernel.experts import Experts, Router, Routing, Stack
from banyan_kernel.fusion import Rope
from banyan_kernel.gated_delta_net import DeltaNetInputs, DeltaNetState, DeltaNetWeights, pending_width
from banyan_kernel.mamba2 import Mamba2Weights
from banyan_kernel.mla import LatentNorms, Rotation
from banyan_kernel.slots import Beam, Slots, Trees
from banyan_kernel.state_rows import ROUTE_COLUMNS, StateRows
from banyan_kernel.states import PagedState
from banyan_kernel.weights import Fp8, Int4, Nvfp4

CAPABILITY = int(sys.argv[1])
TABLE = tuning._tables().get(f"sm{CAPABILITY}", tuning._tables()["gpu"])
FP8 = torch.float8_e4m3fn
shared = []


class Driver:
    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, _):
        return 0


def compile_only(kernel, *arguments, run=triton.JITFunction.run, **options):
    compiled = run(kernel, *arguments, **options | {"warmup": True})
    assert_indices_stay_with_their_values(compiled)
    shared.append(compiled.metadata.shared)


def assert_indices_stay_with_their_values(compiled):
    """Triton lets a reshape that only feeds reductions shuffle its elements, even if one of them is an argmax."""
    listing = compiled.asm["ttgir"]
    shuffled = re.findall(r"(%\w+) = tt.reshape \S+ allow_reorder", listing)
    indexed = re.findall(r'"tt.reduce"\((%\w+), %', listing)
    assert not set(shuffled) & set(indexed), f"{compiled.name} takes the argmax of shuffled values"


triton.runtime.driver.set_active(Driver())
triton.JITFunction.run, tuning.tuning = compile_only, lambda _: TABLE
import banyan_kernel.triton as kernels  # noqa: E402


def new(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def ints(*shape):
    return new(*shape, dtype=torch.int32)


def weight(kind, *shape):
    if kind == "nvfp4":
        return Nvfp4.empty(shape, "cpu")
    if kind == "int4":
        return Int4(ints(*shape[:-1], shape[-1] // 8), new(*shape[:-1], shape[-1] // 128, 2))
    return Fp8(new(*shape, dtype=FP8), new(*shape[:-1], shape[-1] // 128).float()) if kind == "fp8" else new(*shape)


def attention(heads, kv_heads, width, value_width, dtype, cached_as=None):
    keys = new(2, kv_heads, 64, width, dtype=cached_as or dtype)
    work = WorkList(ints(3), ints(4, 6), ints(5), ints(4), ints(4, 16), WorkSize(1, 1, 1))
    kernels.attention(new(4, heads, width, dtype=dtype), keys, keys[..., :value_width], 0.1, None, work)


def mla(tokens, cached_as):
    rotation = Rotation(new(8, 64).float(), ints(tokens), interleaved=True)
    rows, weight = new(2, 1, 64, 576, dtype=cached_as), new(20, 448, 512)
    kernels.store_latents(new(tokens, 1344), LatentNorms(new(512), new(768), 1e-6), rotation, ints(tokens), rows)
    kernels.absorb_queries(new(tokens, 20, 256), weight[:, :192], rotation)
    kernels.project_heads(new(tokens, 20, 512), weight[:, 192:].mT)


def adapters(tokens, dtype):
    down, up = new(8, 1, 3, BAND, 4096, dtype=dtype), new(8, 1, BAND, 6144, dtype=dtype)
    bank, choices = LoraBank(down, up, ints(4), (4096, 1024, 1024)), ints(tokens, 2)
    low = kernels.shrink(new(tokens, 4096, dtype=dtype), bank, choices)
    kernels.expand(low, bank, choices, new(tokens, 6144, dtype=dtype))


def product(tokens, kind):
    x = kernels.round_input(new(tokens, 4096), 128, None) if kind == "fp8" else new(tokens, 4096)
    kernels.multiply(x, weight(kind, 4096, 4096), None, True)


def expansion():
    kernels.unpack_int4(weight("int4", 4096, 4096))
    kernels.unpack_nvfp4(weight("nvfp4", 2688, 464), torch.bfloat16)


def interleave():
    kernels.interleave(new(4, 2880))


def experts(tokens, kind):
    has_shared = kind != "int4"
    router = Router(
        Routing(8), new(128, 2048), picks_shared=has_shared, shared_gate=new(1, 2048) if has_shared else None
    )
    x, routes = kernels.route(new(tokens, 2048), None, new(2048), 1e-6, router)
    shapes = (256, 2048), (2048, 128)
    stacks = [Stack(weight(kind, 128, *shape), shared=weight(kind, *shape) if has_shared else None) for shape in shapes]
    kernels.run_experts(x, routes, Experts(*stacks, "silu"))
    ungated = (Stack(weight(kind, 128, *shape)) for shape in [(128, 2048), (2048, 128)])
    kernels.run_experts(x, routes, Experts(*ungated, "relu2"))


def pointwise(projections, gated):
    """At the sizes of Gemma 4's full layers."""
    kv, norm = new(2, 2, 64, 512), new(512)
    k_norm = norm if "k" in projections else None
    rope = Rope(new(8, 512).float(), ints(4), ints(4), kv, kv, norm, k_norm, 1e-6, None, gated, not gated, projections)
    heads = 16 * (1 + gated) + 2 * (len(projections) - 1)
    kernels.rope_and_store(new(2, 4, heads * 512), rope)
    kernels.add_normed(new(4, 2816), new(8, 4, 2816), new(2816), 1e-6, new(1))
    router = Router(Routing(8), new(128, 2816), norm_weight=new(2816), expert_scales=new(128))
    kernels.route(new(4, 2816), None, new(2816), 1e-6, router)


def recurrent_operands(channels, ssm_shape):
    conv_state = PagedState(new(32, 2, 65536), ints(4), 0, (3, channels))
    ssm_state = PagedState(new(32, 2, 32768).float(), ints(4), 0, ssm_shape)
    return conv_state, ssm_state, StateRows.zeros(2, 64, 64, "cpu")


def gated_delta_net():
    q, k, v, z = new(64, 16, 768).split([128, 128, 256, 256], 2)
    weights = DeltaNetWeights(new(8192, 1, 4), new(32).float(), new(32).float(), new(128), 1e-6)
    conv_state, ssm_state, rows = recurrent_operands(8192, (32, 128, 128))
    state = DeltaNetState(conv_state, ssm_state, ssm_state._replace(shape=(32, pending_width(128, 128))))
    kernels.sort_state_rows(ints(2, ROUTE_COLUMNS), rows)
    kernels.gated_delta_rule(DeltaNetInputs(q, k, v, z, new(64, 64)), weights, state, rows)


def mamba2():
    weights = Mamba2Weights(new(6144, 1, 4), new(6144), *new(3, 64).float(), new(4096), 1e-5)
    kernels.selective_scan(new(64, 10304), weights, *recurrent_operands(6144, (64, 128, 64)))


def new_slots():
    matrix = ints(4, 8192)
    trees = Trees(ints(4, 16), new(4, 16, dtype=torch.int64))
    return Slots(matrix[:, :13], matrix[:, 16:32], matrix[:, 4128:], ints(4, 8), new(4, 8), trees, 64)


def drafts(width):
    """With the vocabulary of Qwen 3.5."""
    beam = Beam(ints(2), new(2, 16).float(), ints(2 * width))
    kernels.branch(new(2 * width, 248320), ints(248320), new_slots(), beam, 1)


def shortlist():
    kernels.rescore_shortlist(new(2, 248320), new(2, 5120), new(248320, 5120))


def matches():
    slots = new_slots()
    kernels.continue_matches(slots, ints(2), ints(4, 8192)[:, 32:])
    kernels.copy_long_matches(slots, ints(2), 4, ints(2))


KINDS = ["int4", "nvfp4", "fp8"] if CAPABILITY >= 89 else ["int4", "nvfp4"]
HEADS = [(32, 8, 128, 128), (16, 8, 256, 256), (16, 1, 576, 512)]  # Llama's, Gemma's and DeepSeek's
CASES = [
    (interleave,),
    (expansion,),
    *((pointwise, projections, False) for projections in ("qkv", "qk", "q")),
    (pointwise, "qkv", True),
    *((attention, *heads, torch.bfloat16) for heads in HEADS),
    *((attention, *heads, torch.float32) for heads in HEADS[:2]),
    *((attention, *HEADS[0], torch.bfloat16, FP8) for kind in KINDS if kind == "fp8"),
    *((mla, tokens, torch.bfloat16) for tokens in (1, 96, 2048)),
    *((mla, 1, FP8) for kind in KINDS if kind == "fp8"),
    *((adapters, tokens, torch.bfloat16) for tokens in (8, 1024, 2048)),
    *((product, tokens, kind) for tokens in (8, 192, 2048) for kind in KINDS),
    *((experts, tokens, kind) for tokens in (1, 256, 2048) for kind in ["plain", *KINDS]),
    (gated_delta_net,),
    (mamba2,),
    (matches,),
    *((drafts, width) for width in (1, 4)),
    (shortlist,),
]
for case, *arguments in CASES:
    if case.__name__ in sys.argv[2:] or not sys.argv[2:]:
        shared.clear()
        case(*arguments)
        print(case.__name__, *arguments, max(shared), flush=True)
