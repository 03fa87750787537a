"""A model whose KV cells are hashes of their prefix, and a device that runs it late, through page tables.

Every token depends on every cell before it, so a wrong, stale or recycled page changes the output.
"""

import random
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from banyan.protocol.messages import Constraint, Finish, TokenLogprob
from banyan.protocol.plan import Admission, StepResult, Tree

EOS, VOCAB_SIZE = 256, 260
ALPHABET = [*b"abcdefgh<>", EOS]  # all that the model ever says


class _Bytes:
    eos_token_id, bos_token_id, special_token_ids = EOS, None, [EOS]
    tokens = [bytes([byte]) for byte in range(256)] + [b"<eos>"]

    def __call__(self, text):
        return list(text)


@cache
def vocabulary():
    return LLTokenizer(TokenizerWrapper(_Bytes()), n_vocab=VOCAB_SIZE)


BARRED = "barred"


def choose(digest, sampling, num_output, allowed):
    if num_output < sampling.min_tokens:
        allowed = [token for token in allowed if token not in sampling.stop_token_ids]
    return allowed[hash((digest, sampling.seed)) % len(allowed)]


def score(digest, token):
    return TokenLogprob(token, -float(hash((digest, token)) % 100_000))


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish: Finish | None = None


def inputs(request):
    """What the model reads for each token of a prompt. In a whole span, that depends on the later tokens too."""
    read = [hash((token, len(request.adapter))) if request.adapter else token for token in request.token_ids]
    for start, stop, digest, whole in ((span.start, span.stop, span.digest, span.whole) for span in request.spans):
        extra = (*digest, *read[start : stop if whole else start])
        read[start:stop] = [hash((token, extra)) for token in read[start:stop]]
    return read


def cells_of(read):
    return list(accumulate(read, lambda cell, token: hash((cell, token)), initial=0))[1:]


def run_alone(request, max_length):
    """The expected reply: one token at a time, with no scheduler, pages or guide."""
    sampling, constraint, asked = request.sampling, request.constraint or Constraint(), request.logprobs
    reply, cell, digest, scores = Reply(), 0, 0, []
    for token, read in zip(request.token_ids, inputs(request)):
        scores.append(score(digest, token))
        cell = hash((cell, read))
        digest += cell
    if asked and asked.prompt_start is not None:
        reply.prompt_logprobs = scores[asked.prompt_start :]
    matcher = constraint.grammar and LLMatcher(vocabulary(), constraint.grammar, log_level=0)
    if (matcher and matcher.is_error()) or len(request.token_ids) + (sampling.max_tokens > 0) > max_length:
        return Reply(finish=Finish("error"))
    output, closer, stops = reply.tokens, list(constraint.reasoning_end), sampling.stop_token_ids
    while not reply.finish and len(output) < min(sampling.max_tokens, max_length - len(request.token_ids)):
        if closer and constraint.reasoning_budget is not None and len(output) >= constraint.reasoning_budget:
            allowed = [closer[max(n for n in range(len(closer)) if n == 0 or output[-n:] == closer[:n])]]
        elif not matcher:
            allowed = ALPHABET
        elif closer:
            allowed = [token for token in ALPHABET if token not in stops]
        else:
            allowed = [t for t in ALPHABET if (t in stops and matcher.is_accepting()) or _continues(matcher, t)]
        token = choose(digest, sampling, len(output), allowed)
        output.append(token)
        if asked:
            reply.logprobs.append(score(digest, token))
        cell = hash((cell, token))
        digest += cell
        if token in stops and len(output) > sampling.min_tokens:
            reply.finish = Finish("stop", token)
        elif closer:
            closer = [] if output[-len(closer) :] == closer else closer
        elif matcher:
            assert matcher.consume_token(token)
            if not any(_continues(matcher, t) for t in ALPHABET):
                reply.finish = Finish("stop")
    reply.finish = reply.finish or Finish("length")
    return reply


def _continues(matcher, token):
    return token != EOS and matcher.validate_tokens([token]) == 1


@dataclass
class _Slot:
    admission: Admission
    tokens: list  # as the model reads them
    length: int
    tables: dict = field(default_factory=lambda: defaultdict(list))  # by group
    tree: Tree | None = None

    @property
    def pages(self):
        return self.tables[0]


class FakeRunner:
    """Runs a step only when its result is collected, and checks what protocol/plan.py promises the device."""

    def __init__(self, capacity, seed, cached_pages, requests=None):
        self._requests = requests  # by id, which is also the seed; without them, there are no spans or adapters
        self.capacity = capacity
        self.plans, self.groups = [], []
        self._random = random.Random(seed)
        self._cached_pages = cached_pages
        self.memory = {page: [-1] * capacity.page_size for page in range(1, capacity.pool_pages + 1)}
        self._slots = {}
        self._launched = deque()
        self._masks = deque()
        self._readers = {}  # page: the slots that used it in the last step, if the next was launched by then

    def forward(self, plan):
        assert len(self._launched) == len(self._masks) <= 1
        assert plan.slots and all(plan.counts) and len(set(plan.slots)) == len(plan.slots)
        committed = {index: slot.length for index, slot in self._slots.items()}
        for step in [*self._launched, plan]:
            committed |= {admission.slot: admission.num_cached for admission in step.admitted}
        for step in self._launched:
            assert not set(step.slots) & {admission.slot for admission in plan.admitted}, "a slot was reused too soon"
        assert plan.shared[0] == 0
        for shared, pair in zip(plan.shared[1:], pairwise(plan.slots)):
            assert shared <= min(committed[slot] for slot in pair), "uncommitted KV is shared"
        self._launched.append(plan)
        self.plans.append(plan)

    def sample(self, masks, processings):
        self._masks.append(
            dict(zip(masks.rows, masks.bits.tolist())) | dict.fromkeys(masks.barred, BARRED) if masks else {}
        )

    def collect(self):
        plan, masks = self._launched.popleft(), self._masks.popleft()
        self._apply(plan)
        slots = [self._slots[index] for index in plan.slots]
        readers = self._check_sharing(plan, slots)
        cached = self._cached_pages()
        result = StepResult(plan.step, [])
        size = self.capacity.page_size
        for row, (index, slot, count) in enumerate(zip(plan.slots, slots, plan.counts)):
            assert slot.length <= plan.starts[row] and plan.starts[row] + count <= self.capacity.context_length
            assert plan.starts[row] + count <= len(slot.pages) * size, "a row has too few pages"
            for page in slot.pages[slot.length // size : (slot.length + count - 1) // size + 1]:
                assert page not in cached and readers[page] == [row], "a shared page is written"
                assert self._readers.get(page, [index]) == [index], "a page was reused too soon"
            first = row + sum(plan.drafts[:row])
            self._run(plan, row, slot, {index - first: mask for index, mask in masks.items()}, result)
            slot.tree = None
            if plan.drafting and plan.drafting.rows[row]:
                self._draft(plan, row, slot, result)
        self._readers = {page: [plan.slots[row] for row in rows] for page, rows in readers.items() if self._launched}
        return result

    def _apply(self, plan):
        for admission in plan.admitted:
            assert admission.slot < self.capacity.max_running_requests
            prompt = inputs(self._requests[admission.sampling.seed]) if self._requests else []
            tokens = prompt + admission.token_ids[len(prompt) :]
            self._slots[admission.slot] = _Slot(admission, tokens, admission.num_cached)
        for write in plan.page_writes:
            pages = self._slots[write.slot].tables[write.group]
            first = write.index * (self.capacity.groups[write.group - 1].pages_per_entry if write.group else 1)
            assert write.group or first <= len(pages)
            pages += [0] * (first - len(pages))
            pages[first : first + len(write.pages)] = write.pages
        for forced in plan.forced:
            assert forced.position == len(self._slots[forced.slot].tokens)
            self._slots[forced.slot].tokens += forced.token_ids

    def _check_sharing(self, plan, slots):
        for shared, (above, below) in zip(plan.shared[1:], pairwise(slots)):
            same = sum(a == b for a, b in zip(above.pages, below.pages))
            assert shared == same * self.capacity.page_size and above.pages[:same] == below.pages[:same]
        readers = {}
        for row, slot in enumerate(slots):
            for page in slot.pages:
                readers.setdefault(page, []).append(row)
        assert all(rows[-1] - rows[0] == len(rows) - 1 for rows in readers.values()), "rows are out of tree order"
        return readers

    def _run(self, plan, row, slot, masks, result):
        start, count, admission = slot.length, plan.counts[row], slot.admission
        drafts = plan.drafts[row] if plan.drafts else 0
        for span in self._requests[admission.sampling.seed].spans if self._requests else ():
            cuts = [edge for edge in (start, start + count) if span.start < edge < span.stop]
            assert not (span.whole and cuts), "a whole span is split"
        assert drafts == max(start + count - len(slot.tokens), 0)
        assert not drafts or (drafts == count - 1 and plan.samples[row] and drafts <= len(slot.tree.token_ids))
        cells = self._cells(slot)
        digests = [sum(cells)]

        def compute():
            cells.append(hash((cells[-1] if cells else 0, slot.tokens[len(cells)])))
            digests.append(digests[-1] + cells[-1])

        for _ in range(count - drafts):
            compute()
        run, logprobs = [], []
        if plan.samples[row]:
            assert len(cells) == len(slot.tokens)
            node = 0
            while node is not None:
                if run:
                    compute()
                mask = masks.get(node)
                allowed = [token for token in ALPHABET if mask is None or mask[token // 32] >> token % 32 & 1]
                run.append(choose(digests[-1], admission.sampling, len(slot.tokens) - admission.num_prompt, allowed))
                logprobs.append(score(digests[-1], run[-1]))
                slot.tokens.append(run[-1])
                edges = enumerate(list(zip(*slot.tree))[:drafts] if drafts else [], 1)
                node = next((i for i, edge in edges if edge == (run[-1], node) and masks.get(i) != BARRED), None)
        slot.length = len(cells)
        for position in range(start, start + count * self.capacity.has_full_layers):  # rejected drafts leave rubbish
            page, offset = divmod(position, self.capacity.page_size)
            self.memory[slot.pages[page]][offset] = cells[position] if position < len(cells) else -2
        for group in self.groups:
            group.run(plan, row, slot.tables[group.number], start, cells)
        result.token_ids.append(run)
        if run and admission.logprobs:
            result.logprobs[row] = logprobs
        for scoring in plan.scorings:
            if scoring.row == row:
                assert scoring.offset + len(scoring.targets) <= count
                result.prompt_logprobs[row] = list(map(score, digests[1 + scoring.offset :], scoring.targets))

    def _cells(self, slot):
        if not self.capacity.has_full_layers:
            return cells_of(slot.tokens[: slot.length])
        return [cell for page in slot.pages for cell in self.memory[page]][: slot.length]

    def _draft(self, plan, row, slot, result):
        """A random tree, in which half the nodes are what the model would say without a grammar."""
        offer, size, admission = self.capacity.drafts[plan.drafting.offer], self.capacity.page_size, slot.admission
        assert plan.samples[row] and slot.length + offer.reach <= len(slot.pages) * size, "no pages to draft into"
        cells = self._cells(slot)
        cell = hash((cells[-1], slot.tokens[-1]))
        states, slot.tree = [(cell, sum(cells) + cell, len(slot.tokens) - admission.num_prompt)], Tree([], [])
        for node in range(1, offer.nodes):
            parent = self._random.choice([node - 1, self._random.randrange(node)])
            cell, digest, num_output = states[parent]
            token = self._random.choice(
                [choose(digest, admission.sampling, num_output, ALPHABET), self._random.choice(ALPHABET)]
            )
            cell = hash((cell, token))
            states.append((cell, digest + cell, num_output + 1))
            slot.tree.token_ids.append(token)
            slot.tree.parents.append(parent)
        if row in plan.drafting.reported:
            result.trees[row] = slot.tree
