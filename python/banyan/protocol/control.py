"""What the operator tells a running engine. Each ControlMessage gets one ControlReply."""

from typing import Literal

from msgspec import Struct


class Flush(Struct, frozen=True, tag=True):
    """Empties the prefix cache."""


class Pause(Struct, frozen=True, tag=True):
    retract: bool  # whether running requests give up their KV, and compute it again when they resume


class Resume(Struct, frozen=True, tag=True):
    pass


class Tune(Struct, frozen=True, tag=True):
    """The settings that can change while the server runs. None leaves one as it is."""

    chunked_prefill_size: int | None = None
    schedule_policy: Literal["fair", "fcfs", "lpm"] | None = None
    speculative_num_draft_tokens: int | None = None
    disable_adaptive_speculation: bool | None = None


class NameWeights(Struct, frozen=True, tag=True):
    version: str


class StartProfile(Struct, frozen=True, tag=True):
    output_dir: str
    activities: tuple[str, ...] = ("CPU", "GPU")
    num_steps: int | None = None  # in each trace; None records until StopProfile
    start_step: int = 0  # how many steps to let pass first
    by_stage: bool = False
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Struct, frozen=True, tag=True):
    pass


class LoadAdapter(Struct, frozen=True, tag=True):
    name: str
    path: str
    pinned: bool = False  # it keeps its LoRA slot once it has one
    replaces: bool = False
    key: str = ""  # minted by the scheduler, and different for each load


class UnloadAdapter(Struct, frozen=True, tag=True):
    name: str


class ForgetAdapter(Struct, frozen=True, tag=True):
    """For the runner alone: the last request of an unloaded adapter has ended."""

    key: str


class FromDisk(Struct, frozen=True, tag=True):
    path: str
    load_format: str = "auto"
    version: str | None = None  # as in the other updates, the new weights' name. None keeps the old one.


class FromTensors(Struct, frozen=True, tag=True):
    files: list[bytes]  # in the safetensors format
    version: str | None = None


class FromGroup(Struct, frozen=True, tag=True):
    group: str
    tensors: list[tuple[str, str, tuple[int, ...]]]  # the name, dtype and shape of each broadcast
    version: str | None = None


class JoinGroup(Struct, frozen=True, tag=True):
    name: str
    address: str
    port: int
    rank: int  # in the group, of the model's first rank
    size: int
    backend: str
    seconds: float  # how long to wait for the other members, on joining and at each broadcast


class LeaveGroup(Struct, frozen=True, tag=True):
    name: str


class ReadWeight(Struct, frozen=True, tag=True):
    name: str
    rows: int


Part = Literal["kv_cache", "weights", "cuda_graph"]


class ReleaseMemory(Struct, frozen=True, tag=True):
    """Its ControlReply lists the parts that are now released, as does ResumeMemory's."""

    parts: tuple[Part, ...]


class ResumeMemory(Struct, frozen=True, tag=True):
    parts: tuple[Part, ...]


Update = FromDisk | FromTensors | FromGroup
# Requests that may take many steps. They are done in turn, so their replies can come after those of later requests.
AsyncControlRequest = (
    LoadAdapter
    | UnloadAdapter
    | ForgetAdapter
    | Update
    | JoinGroup
    | LeaveGroup
    | ReadWeight
    | ReleaseMemory
    | ResumeMemory
)
ControlRequest = Flush | Pause | Resume | Tune | NameWeights | StartProfile | StopProfile | AsyncControlRequest


class ControlMessage(Struct, frozen=True, tag=True):
    """The scheduler carries it out between steps, with none in flight."""

    id: int
    request: ControlRequest


class ControlReply(Struct, frozen=True, tag=True):
    id: int
    text: str
    refused: bool = False
    param: str | None = None
