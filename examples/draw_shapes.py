"""Draws pictures of coloured shapes, each with a question that counts some of them.

`python examples/draw_shapes.py data/shapes` writes the rows of `data=shapes`.
"""

import base64
import io
import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {"red": (220, 30, 30), "green": (20, 160, 40), "blue": (30, 70, 220)}
CELLS, CELL = 4, 40  # a shape lies within one cell of a square grid, of so many pixels
SPLITS = {"train": range(320), "test": range(1000, 1100)}  # their seeds


def draw(seed: int) -> tuple[Image.Image, str, int]:
    """A picture, its question and the answer. One to five shapes have the colour that is asked for."""
    rng, answer = random.Random(seed), 1 + seed % 5
    asked, *others = rng.sample(list(COLOURS), len(COLOURS))
    colours = [asked] * answer + rng.choices(others, k=rng.randint(1, 4))
    picture = Image.new("RGB", (CELLS * CELL, CELLS * CELL), "white")
    pen = ImageDraw.Draw(picture)
    for colour, cell in zip(colours, rng.sample(range(CELLS**2), len(colours)), strict=True):
        size = rng.randint(22, 30)
        left, top = (CELL * at + rng.randint(3, CELL - size - 3) for at in divmod(cell, CELLS))
        rng.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), COLOURS[colour])
    return picture, f"How many {asked} shapes are there? Answer with a number.", answer


def row(seed: int) -> dict[str, str]:
    picture, question, answer = draw(seed)
    picture.quantize(len(COLOURS) + 1).save(file := io.BytesIO(), "PNG", optimize=True)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"question": question, "answer": str(answer), "image": url}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name, seeds in SPLITS.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row(seed)) + "\n" for seed in seeds))
