"""The races of `make bench`: one method of `Bench` for each kind of work."""

import argparse
import json
import math
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from datasets import Dataset

from benchmarks import agent, llama_cpp, rows, synthetic
from benchmarks.flops import matmul_rate, useful_flops
from benchmarks.sampling import Samplers
from benchmarks.sides import (
    AGREEMENT,
    GROUPED,
    ROOT,
    Measured,
    Tuning,
    Workload,
    ask_trl,
    curves_gap,
    read_lines,
    run_preftune,
    run_trl,
)
from conf.schema import Config
from pipeline.runs.folders import new_folder
from trainers.models.context import context_length
from trainers.models.files import ModelFiles
from trainers.models.precision import compute_precision

_PAIRS_IN_A_LIST = math.comb(rows.RANKED_REPLIES, 2)
_TRL_SEED = 42  # its default
_GRPO_PROMPTS = range(135, 166)  # in tokens. They are alike, so that TRL loses little to padding.


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.files = ModelFiles(synthetic.model_path(args.model, scratch / "model"), "--model")
        self.bf16 = compute_precision(Config(), self.device, self.files) == torch.bfloat16
        self.data = args.data or [synthetic.write_pairs(scratch / "made-up.jsonl", 12 * args.pairs)]
        self.pairs = self.draw(args.pairs)
        self.folder = new_folder("bench").resolve()  # keeps the rows and every run's figures
        self.folder.mkdir(parents=True)

    def draw(self, count: int) -> rows.Pairs:
        pairs = rows.draw_pairs(self.data, count, self.files.tokenizer(), self.args.max_length)
        prompts = fmean(len(example.prompt) for example in pairs.examples)
        replies = fmean(len(response.ids) for example in pairs.examples for response in example.responses)
        say(f"{count} pairs, with prompts of {prompts:.0f} and replies of {replies:.0f} tokens on average.")
        say(f"Passed over: {dict(pairs.left_out) or 'none'}.")
        return pairs

    def workload(self, mode: str, name: str, table: Sequence[rows.Row], batch_size: int | None = None) -> Workload:
        file = str(rows.write_rows(self.folder / f"{name}.jsonl", table))
        return Workload(
            mode, self.files.path, file, batch_size or self.args.batch_size, self.args.max_length, self.bf16
        )

    def cache(self, name: str) -> Path:
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        return self.scratch / name

    def agree(self, ours: Workload, theirs: Workload) -> None:
        """In fp32, and then with our side in bf16 if that is timed. TRL's bf16 passes miss its smallest updates."""
        # KTO's estimate of the KL is TRL's only when TRL has the whole step in one micro-batch.
        tuning = Tuning(theirs.batch_size if theirs.mode == "kto" else 1)
        peer = None
        for precision in ("fp32", "bf16") if self.bf16 else ("fp32",):
            own = run_preftune(replace(ours, shuffle=False, bf16=precision == "bf16"), self.cache("ours"))
            if peer is None or ours.same_samples:  # which differ with our precision
                peer = run_trl(replace(theirs, shuffle=False, bf16=False), tuning, self.cache("trl"))
            gap = curves_gap(ours.mode, vars(own), vars(peer))
            say(f"Over {len(own.losses)} steps in {precision}, losses and gradient norms differ by at most {gap:.3%}.")
            if not gap < AGREEMENT[precision]:
                sys.exit(f"The sides do not compute the same, so nothing is timed:\n{own}\n{peer}")

    def tune(self, mode: str, name: str, table: Sequence[rows.Row]) -> Tuning:
        if self.args.trl_micro_batch:
            size = max(self.args.trl_micro_batch, 2 if mode == "kto" else 1)
            return Tuning(fitting(size, self.args.batch_size), grouped=size > 1 and mode in GROUPED)
        trial = replace(self.workload(mode, f"{name}-trial", table[: self.args.trial_rows]), stands_for=len(table))
        return self.search(trial)

    def search(self, trial: Workload) -> Tuning:
        trials, *_ = ask_trl("search", trial, Tuning(2 if trial.mode == "kto" else 1), self.cache("trl"))
        say("TRL's trials: " + "; ".join(f"{Tuning(**tuning)}: {seconds:.1f} s" for tuning, seconds in trials))
        return Tuning(**trials[0][0])

    def race(self, work: str, runs: dict[str, Callable[[], Measured]]) -> dict[str, list[Measured]]:
        results: dict[str, list[Measured]] = {name: [] for name in runs}
        for _ in range(self.args.repeats):
            for name, run in runs.items():
                results[name].append(measured := run())
                self.keep(work, name, asdict(measured))
                print(f"  {name}: {measured.seconds:.1f} s, {measured.peak_gb:.2f} GB", file=sys.stderr)
        say("\n| Run | Process (s) | Steps (s) | Peak memory (GB) |\n|---|---|---|---|")
        for name, all_runs in results.items():
            columns = (("seconds", 0), ("step_seconds", 0), ("peak_gb", 2))
            say(f"| {name} | {' | '.join(spread([getattr(m, key) for m in all_runs], n) for key, n in columns)} |")
        say("")
        return results

    def keep(self, work: str, run: str, figures: dict[str, Any]) -> None:
        with (self.folder / "runs.jsonl").open("a") as stream:
            stream.write(json.dumps({"model": self.args.model, "work": work, "run": run} | figures) + "\n")

    def duel(self, work: str, ours: Workload, theirs: Workload, tuning: Tuning) -> list[list[Measured]]:
        results = self.race(
            work,
            {
                "preftune": lambda: run_preftune(ours, self.cache("ours")),
                f"TRL ({tuning})": lambda: run_trl(theirs, tuning, self.cache("trl")),
            },
        )
        say(f"Speed: {speed(*results.values())}")
        return list(results.values())

    def dpo(self, caches: bool = True) -> tuple[str, float]:
        """Returns the first run's speed and its share of TRL's memory. `caches` adds the runs with stored scores."""
        self.agree(*[self.workload("dpo", "dpo-check", self.pairs.rows[:6], 2)] * 2)
        workload, best = self.workload("dpo", "dpo", self.pairs.rows), self.tune("dpo", "dpo", self.pairs.rows)
        live, stored = replace(best, precomputed=False), replace(best, precomputed=True)
        later = replace(workload, beta=0.2)
        flops = useful_flops(self.files.weights(torch.float32, empty=True), self.pairs.examples)
        rates, shares = [], []

        def ours(workload: Workload, cache: Path) -> Measured:
            before, measured = matmul_rate(self.device, self.bf16), run_preftune(workload, cache)
            rates.append(fmean([before, matmul_rate(self.device, self.bf16)]))
            shares.append(100 * flops / measured.step_seconds / rates[-1])
            return measured

        def theirs(tuning: Tuning) -> Measured:
            return run_trl(workload, tuning, self.cache("trl"))

        runs: dict[str, Callable[[], Measured]] = {"preftune": lambda: ours(workload, self.cache("ours"))}
        # A short trial does not predict which of these two is faster in a whole run.
        tunings = [stored, live] if (caches or best.precomputed) and not self.args.trl_micro_batch else [live]
        runs |= {f"TRL ({tuning})": partial(theirs, tuning) for tuning in tunings}
        if caches:
            runs["preftune, later job"] = lambda: ours(later, self.scratch / "ours")
        if caches and self.args.cached_trl:
            ask_trl("fill_caches", workload, stored, warm := self.cache("trl-warm"))
            runs["TRL, later job"] = lambda: run_trl(later, stored, warm)
        results = self.race("dpo", runs)
        again, peer_again = (results.pop(f"{side}, later job", None) for side in ("preftune", "TRL"))
        first, *peers = results.values()
        fastest = min(peers, key=partial(middle, "seconds"))
        memory = middle("peak_gb", first) / middle("peak_gb", peers[-1])
        say(f"First run: {speed(first, fastest)}")
        say(f"Memory: {memory:.2f} of TRL's with a live reference.")
        if again:
            say(f"Later job, against TRL's first run: {speed(again, fastest)}")
        if again and peer_again:
            say(f"Later job, against TRL with its own caches filled: {speed(again, peer_again)}")
        say(
            f"Useful FLOP/s in steps: {spread(shares)}% of a matmul rate of {spread([r / 1e9 for r in rates])} GFLOP/s."
        )
        return speed(first, fastest), memory

    def ranked(self) -> None:
        def workloads(name: str, prompts: int, per_step: int) -> tuple[Workload, Workload]:
            lists = rows.ranked(self.pairs.rows, prompts)
            ours = self.workload("dpo", name, lists, per_step)
            theirs = self.workload("dpo", f"{name}-pairs", rows.all_pairs(lists), per_step * _PAIRS_IN_A_LIST)
            # A borrowed reply may overrun the limit, and neither side is to cut it.
            limit = min(2 * ours.max_length, context_length(self.files.config()) or sys.maxsize)
            return replace(ours, max_length=limit), replace(theirs, max_length=limit)

        self.agree(*workloads("ranked-check", 2, 1))
        per_step = math.ceil(self.args.batch_size / _PAIRS_IN_A_LIST)
        prompts = per_step * math.ceil(self.args.pairs / _PAIRS_IN_A_LIST / per_step)
        say(f"{prompts} prompts give {prompts * _PAIRS_IN_A_LIST} pairs.")
        ours, theirs = workloads("ranked", prompts, per_step)
        tuning = self.tune("dpo", "ranked", rows.all_pairs(rows.ranked(self.pairs.rows, prompts)))
        self.duel("ranked", ours, theirs, replace(tuning, micro_batch=fitting(tuning.micro_batch, theirs.batch_size)))

    def kto(self) -> None:
        table = rows.labelled(self.pairs.rows)
        shuffled = Dataset.from_list(table[:6]).shuffle(seed=_TRL_SEED).to_list()  # as TRL always does
        self.agree(
            self.workload("kto", "kto-check-shuffled", shuffled, 2), self.workload("kto", "kto-check", table[:6], 2)
        )
        self.duel("kto", workload := self.workload("kto", "kto", table), workload, self.tune("kto", "kto", table))

    def sft(self) -> None:
        table = rows.targets(self.pairs.rows)
        self.agree(*[self.workload("sft", "sft-check", table[:6], 2)] * 2)
        self.duel("sft", workload := self.workload("sft", "sft", table), workload, self.tune("sft", "sft", table))

    def scale(self) -> None:
        def run(pairs: rows.Pairs) -> Measured:
            return run_preftune(self.workload("dpo", f"scale-{len(pairs.rows)}", pairs.rows), self.cache("ours"))

        sizes = (self.pairs, self.draw(10 * self.args.pairs))
        small, large = self.race("scale", {f"{len(pairs.rows)} pairs": partial(run, pairs) for pairs in sizes}).values()
        time, memory = (middle(key, large) / middle(key, small) for key in ("seconds", "peak_gb"))
        say(f"Ten times the pairs take {time:.1f} times the time and {memory:.2f} times the memory.")

    def sampling(self) -> None:
        prompts = [example.prompt for example in self.pairs.examples[: self.args.prompts]]
        samplers, rates = Samplers(self.files, self.device, self.bf16), dict[str, list[float]]()
        for name, seconds, tokens in samplers.race(prompts, self.args.sampling_repeats):
            self.keep("sampling", name, {"seconds": seconds, "tokens": tokens})
            rates.setdefault(name, []).append(tokens / seconds)
        say("| Sampler | Completion tokens a second |\n|---|---|")
        say("\n".join(f"| {name} | {spread(values)} |" for name, values in rates.items()))
        ours, *theirs = map(median, rates.values())
        say(f"\nSpeed on {len(prompts)} prompts: {ours / max(theirs):.2f} times that of generate at its best.")
        if self.args.llama_cpp:
            say("\n| Completions of one prompt, none of which ends | preftune | llama.cpp in fp32 |\n|---|---|---|")
            gguf = llama_cpp.write_gguf(samplers.plain, self.scratch / "model.gguf")
            for count in (8, 32):
                mark = llama_cpp.tokens_a_second(self.args.llama_cpp, gguf, len(prompts[0]), count)
                say(f"| {count} | {samplers.rate_without_stops(prompts[0], count):.0f} | {mark:.0f} |")

    def grpo(self) -> tuple[str, float]:
        """Returns the speed, and the share of TRL's memory."""
        args, tokenizer = self.args, self.files.tokenizer()
        drawn = rows.draw_pairs(self.data, args.prompts, tokenizer, args.max_length, _GRPO_PROMPTS)
        table = [{"prompt": row["prompt"]} for row in drawn.rows]

        def workload(name: str, count: int, batch_size: int) -> Workload:
            # At TRL's rate the policies stay near their start, and so their replies stay alike in length.
            plain = self.workload("grpo", name, table[:count], batch_size)
            return replace(plain, beta=0.0, lr=1e-6, max_length=_GRPO_PROMPTS.stop + plain.new_tokens)

        whole, length = workload("grpo", len(table), args.step_prompts), fmean(len(e.prompt) for e in drawn.examples)
        say(f"{len(table)} prompts of {length:.0f} tokens on average, each with {whole.samples} samples.")
        return self._online("grpo", whole, workload)

    def agent(self) -> tuple[str, float]:
        """Like `grpo`, on episodes of several turns with tools."""
        model = agent.write_model(self.files.config(), self.files.tokenizer(), self.scratch / "agent")
        table = agent.prompts(self.args.agent_prompts)

        def workload(name: str, count: int, batch_size: int) -> Workload:
            plain = self.workload("grpo", name.replace("grpo", "agent"), table[:count], batch_size)
            return replace(plain, model=model, beta=0.0, lr=1e-6, max_length=1280, new_tokens=32, turns=agent.TURNS)

        tokenizer = ModelFiles(model, "--model").tokenizer()
        sizes = [len(tokenizer.apply_chat_template(table[0]["prompt"], tools=t).input_ids) for t in (None, agent.TOOLS)]
        say(f"{len(table)} prompts, {agent.TURNS} turns. The tools take {sizes[1] - sizes[0]} tokens.")
        return self._online("agent", workload("grpo", len(table), 2), workload)

    def distill(self) -> tuple[str, float]:
        """Like `grpo`, with one sample for each of the demo's questions, from --student and with --teacher."""
        args, lines = self.args, read_lines(ROOT / "data" / "demo" / "train.jsonl")
        table = [{"prompt": [{"role": "user", "content": line["question"]}]} for line in lines[: args.distill_prompts]]
        models = {"model": args.student, "teacher": args.teacher}

        def workload(name: str, count: int, batch_size: int) -> Workload:
            plain = self.workload("distill", name.replace("grpo", "distill"), table[:count], batch_size)
            return replace(plain, **models, lr=1e-6, samples=1, new_tokens=args.distill_tokens)

        say(f"{len(table)} prompts, each with one sample of up to {args.distill_tokens} tokens.")
        return self._online("distill", workload("grpo", len(table), args.batch_size), workload)

    def images(self) -> dict[str, tuple[str, float]]:
        """DPO of --vision-model, with an image for each pair and with one for four. Returns as `grpo` does, by name."""
        count, found = self.args.image_pairs, {}

        def workload(name: str, table: list[rows.Row], batch_size: int | None = None) -> Workload:
            return replace(self.workload("dpo", name, table, batch_size), model=self.args.vision_model, images=True)

        own, shared = (rows.with_images(self.pairs.rows[:count], self.folder, each) for each in (1, 4))
        self.agree(*[workload("images-check", own[:4], 2)] * 2)
        tuning = Tuning(self.args.trl_micro_batch or 1)
        if not self.args.trl_micro_batch:
            tuning = self.search(workload("images-trial", own[: self.args.trial_rows]))
        for name, table in (("an image each", own), ("an image for four", shared)):
            say(f"{count} pairs, with {name}.")
            whole = workload(name.replace(" ", "-"), table)
            ours, theirs = self.duel(name, whole, whole, tuning)
            found[name] = speed(ours, theirs), middle("peak_gb", ours) / middle("peak_gb", theirs)
        return found

    def image_grpo(self) -> tuple[str, float]:
        """Like `grpo`, with --vision-model describing an image for each prompt."""
        drawn = rows.with_images(self.pairs.rows[: self.args.prompts], self.folder, 1)
        table = [
            {"prompt": [{"role": "user", "content": "Describe this picture."}], "image": r["image"]} for r in drawn
        ]

        def workload(name: str, count: int, batch_size: int) -> Workload:
            plain = self.workload("grpo", f"image-{name}", table[:count], batch_size)
            return replace(plain, model=self.args.vision_model, images=True, beta=0.0, lr=1e-6)

        return self._online("image-grpo", workload("grpo", len(table), self.args.step_prompts), workload)

    def _online(self, work: str, whole: Workload, workload: Callable[[str, int, int], Workload]) -> tuple[str, float]:
        """`workload` makes a smaller one from a name, its prompts and those of a step."""
        args, same = self.args, str(self.folder / f"{work}-check-samples.jsonl")
        check = workload("grpo-check", 2, 1)
        self.agree(*[replace(check, samples=min(2, check.samples), same_samples=same)] * 2)
        tuning = Tuning(args.trl_micro_batch, continuous=args.trl_continuous, fp32=args.trl_continuous and self.bf16)
        if not args.trl_micro_batch:
            tuning = self.search(workload("grpo-trial", *[2 if whole.samples > 1 else whole.batch_size] * 2))
        tuning = replace(tuning, micro_batch=fitting(tuning.micro_batch, whole.sequences))
        sides = self.duel(work, whole, whole, tuning)
        ours, theirs = (middle("sampled_tokens", runs) for runs in sides)
        memory = middle("peak_gb", sides[0]) / middle("peak_gb", sides[1])
        say(f"Memory: {memory:.2f} of TRL's.")
        say(f"Sampled tokens: {ours:,.0f}, and TRL's {theirs:,.0f} ({ours / theirs - 1:+.1%}).")
        say(f"Speed for each sampled token: {(for_each_token := speed(*map(per_token, sides)))}")
        if any(run.equal_groups for run in sides[0]):
            say("Some of our groups had equal rewards and were skipped, which flatters our time.")
        return for_each_token, memory


def say(text: str) -> None:
    print(text, flush=True)


def fitting(micro_batch: int, batch_size: int) -> int:
    """The divisor of the batch that is nearest to the micro-batch."""
    divisors = [size for size in range(1, batch_size + 1) if batch_size % size == 0]
    return min(divisors, key=lambda size: abs(size - micro_batch))


def middle(key: str, runs: Sequence[Measured]) -> float:
    return median(getattr(run, key) for run in runs)


def spread(values: Sequence[float], digits: int = 0) -> str:
    """The median and the range."""
    centre, low, high = (f"{value:.{digits}f}" for value in (median(values), min(values), max(values)))
    return f"{centre} ({low} to {high})" if len(values) > 1 else centre


def per_token(runs: Sequence[Measured]) -> list[Measured]:
    return [replace(run, seconds=run.seconds / run.sampled_tokens) for run in runs]


def speed(ours: Sequence[Measured], theirs: Sequence[Measured]) -> str:
    ratio = middle("seconds", theirs) / middle("seconds", ours)
    by_turn = [b.seconds / a.seconds for a, b in zip(ours, theirs, strict=True)]
    return f"{ratio:.2f} times TRL's (turn by turn, {min(by_turn):.2f} to {max(by_turn):.2f})."
