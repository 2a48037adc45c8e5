"""Small stand-ins for all that the pages name: hub models, hub datasets and the reader's own files."""

import csv

import yaml
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.data.samples import HH, SE, SHP, assistant, hh_row, se_row, shp_row, user, write_jsonl
from tests.images.families import picture, write_family
from tests.support import ROOT, pair_rows
from trainers.models.tiny import tiny_config, tiny_model, tiny_tokenizer

PRESETS = [yaml.safe_load(path.read_text())["path"] for path in (ROOT / "conf" / "model").glob("*.yaml")]
MODELS = {*(name for name in PRESETS if name.count("/") == 1), "Qwen/Qwen3-0.6B", "HuggingFaceTB/SmolLM2-360M-Instruct"}
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CLASSIFIERS = {"distilbert/distilbert-base-uncased-finetuned-sst-2-english": {0: "NEGATIVE", 1: "POSITIVE"}}

PAIRS = pair_rows(40)
TRIPLES = [list(row.values()) for row in PAIRS]
CHATS = [
    {"prompt": prompt, "chosen": [user(prompt), assistant(good)], "rejected": [user(prompt), assistant(bad)]}
    for prompt, good, bad in TRIPLES
]
VOTES = [
    {"prompt": triple[0], "completion": triple[1 + at % 2], "label": 1 - at % 2} for at, triple in enumerate(TRIPLES)
]
QUESTIONS = [{"prompt": f"What is {at} less {at - 7}?", "answer": "7"} for at in range(7, 47)]

FILES = {
    "chats.jsonl": [{"messages": row["chosen"]} for row in CHATS],
    "my_task.yaml": yaml.safe_dump(
        {"task": "mine", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "test.jsonl"}}}
        | {"test_split": "test", "output_type": "loglikelihood", "doc_to_text": "prompt", "doc_to_target": "chosen"}
    ),
    "pairs.csv": PAIRS,
    "pairs.jsonl": PAIRS,
    "pictures.jsonl": [row | {"image": "photos/cat.jpg"} for row in PAIRS],
    "prompts.jsonl": [{"prompt": row["prompt"]} for row in PAIRS[:4]],
    "questions.jsonl": QUESTIONS,
    "rubric.md": "Be kind.",
    "stars.csv": [row | {"label": 1 + at % 5} for at, row in enumerate(VOTES)],
    "test.jsonl": PAIRS[:4],
    "votes.csv": VOTES,
    "rewards.py": "def score(prompts, replies):\n    return [len(reply) for reply in replies]\n\n\ncorrect = score\n",
}

_HH = [hh_row(prompt) for prompt, _, _ in TRIPLES]
_SE = [se_row(prompt, (bad, 1), (good, 2)) for prompt, good, bad in TRIPLES]
_SHP = [shp_row(prompt, bad, 1, good, 2) for prompt, good, bad in TRIPLES]
_SUMS = [{"question": row["prompt"], "answer": "#### 7"} for row in QUESTIONS]
# The rows of each dataset, and its files. A file whose name does not start with "train" gets the last four.
DATASETS = {
    HH: (_HH, ["helpful-base/train", "helpful-base/test"]),
    SHP: (_SHP, ["train", "validation"]),
    SE: (_SE, ["data/cooking.stackexchange.com/train", "data/travel.stackexchange.com/train"]),
    "HuggingFaceH4/ultrafeedback_binarized": (
        CHATS,
        ["data/train_prefs-00000-of-00001", "data/test_prefs-00000-of-00001"],
    ),
    "openai/gsm8k": (_SUMS, ["main/train", "main/test"]),
    "stanfordnlp/imdb": ([{"text": "".join(triple)} for triple in TRIPLES], ["train", "test"]),
}


def save_models(folder):
    """Save the tiny model under each hub id. A folder of that name is loaded in the hub's place."""
    _save(folder / "tiny", AutoModelForCausalLM)
    for name, labels in CLASSIFIERS.items():
        _save(folder / "hub" / name, AutoModelForSequenceClassification, id2label=labels)
    write_family("idefics3", folder / "hub" / VISION_MODEL)
    for name in MODELS - {VISION_MODEL}:
        (folder / "hub" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "hub" / name).symlink_to(folder / "tiny")
    return folder / "hub"


def _save(folder, kind, **changes):
    config = tiny_config()
    config.update(changes)
    tiny_model(kind, config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)


def furnish(folder, models):
    """Put the stand-ins into a page's folder. The datasets go into hub/, for PREFTUNE_DATA_ROOT."""
    for owner in models.iterdir():
        (folder / owner.name).symlink_to(owner)
    (folder / "photos").mkdir()
    picture(0).save(folder / "photos" / "cat.jpg")
    for name, content in FILES.items():
        _write(folder / name, content)
    for name, (rows, files) in DATASETS.items():
        for file in files:
            is_train = file.rpartition("/")[2].startswith("train")
            write_jsonl(folder / "hub" / name / f"{file}.jsonl", rows[:-4] if is_train else rows[-4:])


def _write(path, content):
    if isinstance(content, str):
        path.write_text(content)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as stream:
            writer = csv.DictWriter(stream, list(content[0]))
            writer.writeheader()
            writer.writerows(content)
    else:
        write_jsonl(path, content)
