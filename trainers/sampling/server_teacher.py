"""A teacher on a vLLM server, which gives the likeliest next tokens at each place of a sequence."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from conf.schema import Config
from data.batching.batches import Batch, to_device
from data.errors import UserError
from data.examples import Example, Response
from data.layouts.turns import turn
from data.tokens.teacher_context import ContextFormat
from data.tokens.tokenizer import Tokenizer, tokenize
from trainers.distributed.ranks import Ranks
from trainers.kernels.divergence import REVERSE_KL, over_top_tokens
from trainers.kernels.head import token_log_probs_at
from trainers.runtime.event_loop import gather_or_cancel
from trainers.sampling.client import Client, Served, text_only
from trainers.scoring.executor import Executor, Shard
from trainers.scoring.scorer import Scorer
from trainers.scoring.tokens import predicting_states

_MAX_CONCURRENT = 32  # requests. The server computes logits over the whole vocabulary for each of their tokens.
_COMPARED_TOKENS = 256


class ServerTeacher:
    """All ranks call every method, and rank 0 talks to the server."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self.ranks, self.count = ranks, config.teacher.top_tokens
        self.context: ContextFormat | None = None
        remedy = f"Start it as `vllm serve TEACHER --max-logprobs {self.count}`, and repeat the command."
        self._client = Client(str(config.teacher.url), config.sampling.patience, remedy)
        self.served, self._tokens = Served(id=""), 0  # the second counts the student's tokenizer
        self.has_template = False

    def connect(self, tokenizer: Tokenizer) -> list[int]:
        """Refuse a server with another tokenizer. Returns the token that ends its chat turns, if it has one."""
        client, self._tokens = self._client, len(tokenizer)
        self.served = client.on_main(self.ranks, lambda is_retry: client.served(), is_first=True)
        spread = np.linspace(0, len(tokenizer) - 1, _COMPARED_TOKENS).astype(int).tolist()
        text = " ".join(tokenizer.batch_decode([[token] for token in spread]))
        if self._tokenize(prompt=text) != tokenize(tokenizer, [text])[0]:
            raise other_tokenizer(f"The model at teacher.url, {self.served.id},")
        exchange = [turn("user", "A"), turn("assistant", "B")]
        chat = self._tokenize(messages=exchange, add_generation_prompt=False)
        self.has_template = bool(chat)
        ending = [token for token in chat[-3:] if token in tokenizer.added_tokens_decoder]
        return [token for token in ending if tokenizer.added_tokens_decoder[token].special][-1:]

    def attach(self, shard: Shard, executor: Executor, examples: Sequence[Example], mix: float = REVERSE_KL) -> Shard:
        top = self._client.on_main(self.ranks, lambda is_retry: self._top(examples))
        ids, log_probs = (to_device(part, self.ranks.device) for part in top)
        reads = [(m, partial(_scores, ids[m.places], log_probs[m.places], mix)) for m in shard.micro_batches]
        return replace(shard, micro_batches=[replace(m, read=read) if m.examples else m for m, read in reads])

    def close(self) -> None:
        self._client.close(None)

    def _tokenize(self, **content: object) -> list[int]:
        return self._client.on_main(self.ranks, lambda is_retry: self._client.tokenize(self.served.id, **content))

    async def _top(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """[trained tokens, K] the teacher's likeliest tokens, and their log-probabilities."""
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT)

        async def of_path(prompt: list[int], path: Response) -> list[list[tuple[int, float]]]:
            before = path.context(prompt)
            async with semaphore:
                ids = text_only(before + path.ids, "Set teacher.path in place of teacher.url.")
                places = await self._client.prompt_log_probs(self.served.id, ids, self.count)
            trained = zip(places[len(before) :], path.mask or [True] * len(path.ids), strict=True)
            return [self._padded(top) for top, is_trained in trained if is_trained]

        shown = map(self.context.inserted, examples) if self.context else examples
        paths = await gather_or_cancel(of_path(example.prompt, path) for example in shown for path in example.paths)
        rows = [row for path in paths for row in path]
        table = torch.tensor(rows, dtype=torch.float64).view(-1, self.count, 2)
        return table[..., 0].long(), table[..., 1].float()

    def _padded(self, top: dict[int, float]) -> list[tuple[int, float]]:
        """The server adds the sequence's own token to the likeliest. Spare rows of its head belong to the tail."""
        likeliest = sorted(top.items(), key=lambda item: -item[1])[: self.count]
        known = [(token, value) for token, value in likeliest if token < self._tokens]
        return known + [(0, -math.inf)] * (self.count - len(known))


def other_tokenizer(teacher: str) -> UserError:
    return UserError(
        f"{teacher} has another tokenizer than model.path, so their next-token distributions cannot be compared. "
        "Name a teacher with the student's tokenizer. Or sample from it with task=generate model.path=TEACHER, "
        "and train on that run's generations.jsonl with mode=sft."
    )


def _scores(ids: Tensor, teacher: Tensor, mix: float, scorer: Scorer, batch: Batch) -> Tensor:
    assert scorer.logits
    given = (scorer.model.get_output_embeddings(), batch.targets, scorer.logits, scorer.kernels)
    scores, student = token_log_probs_at(predicting_states(scorer, batch), *given, ids)
    return torch.vstack([scores[:2], over_top_tokens(student, teacher, mix)])
