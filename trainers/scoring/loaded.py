"""A model as a run uses it: built, placed on the ranks, given its fast paths and ready to score."""

import logging
import math
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedModel

from conf.schema import Config, Lora
from data.storage import user_path
from data.tokens.endings import stop_token_ids
from data.tokens.images import image_format
from trainers.distributed.ranks import Ranks
from trainers.distributed.sharding import gather_into, is_sharded, scatter_into, shard
from trainers.models import adapters
from trainers.models.blockwise import release
from trainers.models.builder import BUILD_VERSION, ModelBuilder
from trainers.models.dithering import Dithering
from trainers.models.files import ModelFiles
from trainers.models.host import HostParts
from trainers.models.leftovers import copy_stored_names
from trainers.models.precision import compute_precision, precision_name, saved_dtype, trained_dtype
from trainers.models.processors import check_same_images
from trainers.models.quantization import is_third_party
from trainers.models.quantized_linear import make_plain
from trainers.models.roles import policy_files
from trainers.models.saving import save_model
from trainers.models.structure import blocks, is_reward_model, vision_parts
from trainers.models.vocabulary import Vocabulary
from trainers.patches.fast_path import install_fast_paths
from trainers.runtime.memory import free_memory
from trainers.scoring.budget import fitted_executor
from trainers.scoring.fast_paths import FAST_PATHS, speed_up_layers
from trainers.scoring.image_probe import prove_images
from trainers.scoring.probe import MAX_ROUNDING_ERROR, require_balance, rounding_error
from trainers.scoring.reference import model_fingerprint
from trainers.scoring.saved import checked_when_saved
from trainers.scoring.scorer import Scorer
from trainers.scoring.scorer_paths import ScorerSetup
from trainers.scoring.vision import Vision

log = logging.getLogger("preftune")

_ROUNDING_LOSS_WARNING = 0.1


class LoadedModel:
    """`version` goes to `ModelBuilder`. `pinned` is the precision that a resumed run has used so far."""

    def __init__(
        self,
        config: Config,
        files: ModelFiles,
        vocabulary: Vocabulary,
        ranks: Ranks,
        version: int = BUILD_VERSION,
        pinned: str | None = None,
    ) -> None:
        lora, is_policy = config.model.lora, files == policy_files(config)
        if not is_policy:
            lora, vocabulary = Lora(), _vocabulary_of(files, vocabulary)
            if vocabulary.has_images and (images := image_format(vocabulary.tokenizer)):
                check_same_images(files, images)
        precision = compute_precision(config, ranks.device, files, pinned)
        precision = precision if len(set(ranks.gather(precision))) == 1 else torch.float32  # their devices may differ
        self.builder = ModelBuilder(config, files, vocabulary, lora, precision, version)
        self.ranks, self.vocabulary = ranks, vocabulary
        self.source = self.builder.source  # resolved now, as the hub may have a newer commit when the model is saved
        self._load()
        self._check_precision(may_change=config.train.precision == "auto" and not pinned)
        self._add_vision()
        trains = config.task == "train" and is_policy
        if trains and config.mode.router_weight:
            require_balance(self.scorer, files.path)
        rounds_weights = trains and not lora.rank and trained_dtype(config) == torch.bfloat16
        if rounds_weights and files.config().dtype == torch.float32:
            log.warning(
                f"train.optimizer=adamw_bf16 rounds the fp32 weights of {files.path}, which loses any small change "
                "that they have learned. train.optimizer=adamw_8bit keeps them."
            )
        if trains and lora.dropout:
            self.scorer.dropouts = [layer for name, layer in self.scorer.named_modules() if ".lora_dropout." in name]
        self._install("kernels")
        self.dithering: Dithering | None = None
        if trains and not lora.rank and self.scorer.precision != torch.float32 and version > 2:
            self.dithering = Dithering(self.scorer.model, self.scorer.precision, casts_head=bool(self.scorer.logits))
        self.executor = fitted_executor(self.scorer, config, ranks, trains=trains)

    def _load(self) -> None:
        """Build the model on the ranks, and choose its layout."""
        config, ranks = self.builder.config, self.ranks
        sharded = config.shards and ranks.size > 1 and not is_third_party(self.builder.weight_format)
        self._built = self.builder.build(empty=sharded, device=ranks.device)
        model = adapters.unwrap_peft(self._built)
        speed_up_layers(model, ranks.device, self.builder.precision)
        self.scorer = Scorer(model, self.builder.precision)
        if sharded:
            self._fill_shards()
        else:
            model.to(ranks.device)
        self._install("layout")

    def _add_vision(self) -> None:
        """An agent's tools may return images, although its rows have none."""
        scorer, vocabulary, config = self.scorer, self.vocabulary, self.builder.config
        if (images := image_format(vocabulary.tokenizer)) and vision_parts(scorer.model):
            scorer.vision = Vision(scorer.model, images, vocabulary.image_cache)
        if vocabulary.has_images:
            scorer.require_vision()
        if scorer.vision and scorer.packed and (vocabulary.has_images or config.agent):
            prove_images(scorer, vocabulary.tokenizer, config.train.layout, is_needed=vocabulary.has_images)

    def _install(self, stage: str) -> None:
        setup = ScorerSetup(self.scorer, self.builder.config, on_gpu=self.ranks.device.type == "cuda")
        install_fast_paths(FAST_PATHS[stage], setup)

    def _check_precision(self, may_change: bool) -> None:
        """If 16 bits change the scores too much, reload the model in fp32, or warn if that is not allowed."""
        if is_third_party(self.builder.weight_format):  # the library's kernels may not support fp32
            return
        error = max(self.ranks.gather(rounding_error(self.scorer, self.vocabulary.tokenizer)))
        if error <= MAX_ROUNDING_ERROR:
            return
        amount = f"{error:.0%}" if is_reward_model(self.scorer.model) else f"{error:.2f} nats"
        name = precision_name(self.builder.precision)
        problem = f"is {amount} off for a typical token" if math.isfinite(error) else "overflows"
        found = f"In {name}, {self.builder.files.path} {problem}"
        if not may_change:
            log.warning(f"{found}. For right scores, start a run with train.precision=fp32.")
            return
        remedy = f" For less time and memory, set train.precision={name}." * math.isfinite(error)
        log.warning(f"{found}, so it runs in fp32.{remedy}")
        del self._built, self.scorer
        free_memory()
        self.builder.precision = torch.float32
        self._load()

    def _fill_shards(self) -> None:
        """Shard the model that a single process would load, and record its fingerprint. Shards are never quantized."""
        model, ranks = self.scorer.model, self.ranks
        source = adapters.unwrap_peft(self.builder.build()) if ranks.main else None
        self._source_fingerprint = ranks.on_main(lambda: self._fingerprint_of(source) if source else "")
        if source:
            make_plain(source)
        if model.can_generate():
            model.generation_config = ranks.on_main(lambda: source and source.generation_config)
        copy_stored_names(source, model)
        shard(self.scorer, blocks(model), self.scorer.precision, ranks, self.builder.config.parallel)
        scatter_into(model, source, ranks)

    def fingerprint(self) -> str:
        """A hash of the model as it was loaded. Call this before any training."""
        if is_sharded(self.scorer):
            return self._source_fingerprint
        return self.ranks.gather(self._fingerprint_of(self.scorer.model))[0]

    def _fingerprint_of(self, model: PreTrainedModel) -> str:
        files = self.builder.files
        return model_fingerprint(model, self.builder.precision, new_adapters=files.base() == files)

    @torch.no_grad()
    def take_weights(self, files: ModelFiles) -> None:
        """Set the trained weights to those of a saved model or adapter of the same shape."""
        model, ranks = self.scorer.model, self.ranks
        if self.builder.lora.rank and not is_sharded(self.scorer):
            adapters.take_adapter(self._built, user_path(files.path))
            return
        builder = replace(self.builder, files=files, vocabulary=_vocabulary_of(files, self.vocabulary))
        if is_sharded(self.scorer):
            scatter_into(model, adapters.unwrap_peft(builder.build()) if ranks.main else None, ranks)
            return
        saved = dict(adapters.unwrap_peft(builder.build()).named_parameters())
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.copy_(saved[name])

    def release(self) -> None:
        """Free the weights, even if they are still referenced. FSDP shards are small, and are kept."""
        if not is_sharded(self.scorer):
            release(self.scorer.model)
        free_memory()

    def stop_ids(self) -> list[int]:
        """The tokenizer's and the template's stop tokens, and those that the model itself lists."""
        vocabulary = self.vocabulary
        return list(dict.fromkeys([*stop_token_ids(vocabulary.tokenizer, vocabulary.stops), vocabulary.eos]))

    @cached_property
    def _empty(self) -> PreTrainedModel:
        return self.builder.build(empty=True)

    def empty_twin(self) -> PreTrainedModel:
        """A new copy without weights. It is built once, as building contacts the hub, warns and resets the seed."""
        return deepcopy(self._empty)

    def unsharded(self) -> Scorer:
        """A scorer with the full weights on every rank, for sampling."""
        if not is_sharded(self.scorer):
            return self.scorer
        twin, model = adapters.unwrap_peft(self.empty_twin()), self.scorer.model
        # Autocast would otherwise keep a 16-bit copy beside each of these.
        cast_blocks = blocks(model) if self.scorer.precision != torch.float32 else []
        matrices = {weight for block in cast_blocks for weight in block.parameters() if weight.ndim > 1}
        gather_into(twin, model, self.ranks.device, dict.fromkeys(matrices, self.scorer.precision))
        return self.scorer.for_sampling(twin.requires_grad_(False))

    def save(self, folder: Path, card: str, *, merge: bool = True) -> float | None:
        """Save the model with `save_model`, and return its result. The model cannot be used afterwards."""
        built, model, generation = self._built, self.scorer.model, None
        if self.dithering:
            self.dithering.settle()
        if is_sharded(self.scorer):
            built = self.empty_twin() if self.ranks.main else None
            gather_into(built and adapters.unwrap_peft(built), model, torch.device("cpu"))
            copy_stored_names(model, built and adapters.unwrap_peft(built))
        self.scorer.set_packed(False)
        if model.can_generate():
            generation, stops = model.generation_config, self.stop_ids()
            generation.eos_token_id = stops if len(stops) > 1 else stops[0]

        def write() -> float | None:
            if not merge:
                return save_model(built, self.builder, generation, folder, card, None)
            parts = HostParts(adapters.unwrap_peft(built), self.builder)
            parts.fetch_resident()
            with checked_when_saved(parts, self.source.saved_in(folder / "model"), saved_dtype(self.builder.config)):
                lost = save_model(built, self.builder, generation, folder, card, parts)
            if lost is not None and lost > _ROUNDING_LOSS_WARNING:
                log.warning(f"Rounding to bf16 loses {lost:.0%} of the learned change. model.save_dtype=fp32 keeps it.")
            return lost

        return self.ranks.on_main(write)


def _vocabulary_of(files: ModelFiles, policy: Vocabulary) -> Vocabulary:
    """The policy's tokenizer, with another model's vocabulary size and stop tokens."""
    own = files.tokenizer()
    return replace(policy, size=len(own), eos=own.eos_token_id, stops=files.stop_ids(), has_own_template=True)
