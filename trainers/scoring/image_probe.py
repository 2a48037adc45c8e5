"""The load-time proof with an image: a packed row must give the states of the model's own forward pass."""

from functools import partial

import numpy as np
import torch
from PIL import Image

from data import image_store, pictures
from data.batching.batches import make_batch
from data.errors import UserError, first_line
from data.examples import Example, Response
from data.images import mark_of
from data.tokens.tokenizer import Tokenizer, tokenize
from trainers.patches.fast_path import Results
from trainers.scoring.probe import probe_states, proves_scores
from trainers.scoring.scorer import Scorer

_HEIGHT, _WIDTH = 24, 96  # a processor that splits images makes few tiles of a flat one


def prove_images(scorer: Scorer, tokenizer: Tokenizer, layout: str, *, is_needed: bool) -> None:
    """Let a packed scorer take images if it passes. If not, and the data have images, it becomes padded."""
    vision = scorer.require_vision()
    vision.can_pack = True
    try:
        pixels = np.random.RandomState(0).randint(256, size=(_HEIGHT // 8, _WIDTH // 8, 3), dtype=np.uint8)
        digest = image_store.add_bytes(pictures.encode(Image.fromarray(pixels).resize((_WIDTH, _HEIGHT))))
        (ids,) = tokenize(tokenizer, [f"This is{mark_of(digest)}What does it show?"])
    except Exception as error:  # an agent may never see an image, so its model needs no processor
        vision.can_pack = False
        if is_needed:
            raise UserError(f"The processor cannot prepare an image: {first_line(error.__cause__ or error)}") from error
        return
    vision.can_pack = proves_scores("Packing of images", scorer, partial(_compare, scorer, ids))
    if vision.can_pack or not is_needed:
        return
    if layout == "packed":
        raise UserError(f"{type(scorer.model).__name__} cannot pack rows with images. Set train.layout=auto or padded.")
    scorer.set_packed(False)


@torch.no_grad()
def _compare(scorer: Scorer, ids: list[int]) -> Results:
    """Packed, the sequence branches off another one before its image, so that places and positions differ."""
    example, device = Example(ids, [Response([])]), scorer.model.device
    other = Example([ids[0], 0, 0], [Response([])])
    packed = make_batch([example, other], packed=True, whole=True).to(device)
    places = torch.from_numpy(packed.paths[0]).to(device)
    found = probe_states(scorer, packed, places, scorer.packing_of(packed, trim=False))  # type: ignore[arg-type]
    with scorer.plain():
        plain = scorer.batch_of([example], whole=True)
        return [(found, probe_states(scorer, plain, torch.arange(len(ids), device=device)))]
