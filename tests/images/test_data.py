"""From rows with images, in every spelling, to tokens."""

import base64
import csv
import io
import json
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import datasets
import numpy as np
import pytest
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from conf.schema import Columns, Data, Source
from data import pictures
from data.batching.forest import build_forest
from data.corpus.corpus import load_corpora
from data.corpus.prepare import ExampleSpec
from data.errors import Drop, UserError
from data.examples import Example, Response
from data.image_store import picture_of
from data.images import images_in
from data.reading.in_memory import store_rows
from data.tokens.tokenizer import decode_with_marks
from tests.images.families import picture, plain_inputs, user
from tests.support import write_rows
from tests.tiny import TOKENIZER
from trainers.models.files import ModelFiles
from trainers.models.tiny import tiny_tokenizer
from trainers.scoring.reference import sequence_key

SIDES = {"chosen": "Yes", "rejected": "No"}
ROW = {"prompt": "Why?"} | SIDES


@pytest.fixture
def tokenizer(folder_of):
    return ModelFiles(str(folder_of("qwen3_vl")), "model.path").tokenizer()


@pytest.fixture
def corpus(tmp_path, tokenizer):
    def load(rows, view="pairs", tokenizer=tokenizer, columns=None, **settings):
        path = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        config = Data({"mine": Source(str(path), columns=columns or Columns())}, eval_fraction=0, **settings)
        return load_corpora(config, tokenizer, ExampleSpec(view), 0, tmp_path / "cache")[0]

    return load


def seeds(ids):
    """Which of the pictures a sequence has."""
    known = [picture(seed, *((16, 40) if seed == 2 else ())).tobytes() for seed in range(6)]
    return [known.index(picture_of(image.digest).tobytes()) for _, image in images_in(ids)]


def file_of(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def parts(*content):
    return [{"role": "user", "content": [*content, {"type": "text", "text": "Why?"}]}]


BASE64 = base64.b64encode(file_of(picture(1))).decode()
URL = f"data:image/png;base64,{BASE64}"
SPELLINGS = {
    "a path": {"image": "1.png"},
    "a list": {"Images": ["./1.png"]},
    "a file name": {"file_name": "1.png"},
    "Windows": {"image_path": ".\\1.png"},
    "a data URL": {"image_url": URL},
    "bare base64": {"image_base64": BASE64},
    "two forms": {"image_url": "https://example.invalid/1.png", "image": "1.png"},
    "a mark": {"prompt": "<image>Why?", "images": ["1.png"]},
    "TRL": {"prompt": parts({"type": "image", "text": None}), "images": [{"bytes": None, "path": "1.png"}]},
    "transformers": {"prompt": parts({"type": "image", "image": "1.png"})},
    "OpenAI": {"prompt": parts({"type": "image_url", "image_url": {"url": URL, "detail": "low"}})},
    "Anthropic": {"prompt": parts({"type": "image", "source": {"type": "base64", "data": BASE64}})},
    "a part and a column": {"prompt": parts({"type": "image", "path": "1.png"}), "image": "1.png"},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_processors_tokens_of_that_image(name, corpus, folder_of, caplog):
    (example,) = corpus([ROW | SPELLINGS[name]]).examples()
    expected = plain_inputs(folder_of("qwen3_vl"), [user(picture(1), "Why?")]).input_ids[0].tolist()
    assert list(map(int, example.prompt)) == expected and seeds(example.prompt) == [1]
    assert "not read" not in caplog.text


def test_parquet_tables_and_python_give_the_same_examples(corpus, tmp_path):
    expected = corpus([ROW | {"images": ["1.png", "0.png"]}, ROW]).examples()
    assert [seeds(example.prompt) for example in expected] == [[1, 0], []]
    files = [{"bytes": (tmp_path / f"{seed}.png").read_bytes(), "path": "gone.png"} for seed in (1, 0)]
    stored = datasets.Dataset.from_list([ROW | {"images": files}, ROW | {"images": []}])
    stored = stored.cast_column("images", datasets.List(datasets.Image()))
    stored.to_parquet(tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(
            [[*ROW, "image_2", "image_1"], [*ROW.values(), "0.png", "1.png"], [*ROW.values(), "", ""]]
        )
    opened = [ROW | {"images": [Image.open(tmp_path / f"{seed}.png") for seed in (1, 0)]}, ROW]
    for source in (
        tmp_path / "rows.parquet",
        tmp_path / "rows.csv",
        store_rows(stored, "data"),
        store_rows(opened, "data"),
    ):
        assert corpus(source).examples() == expected
    (drawn,) = corpus(store_rows([ROW | {"image": picture(5)}], "data")).examples()
    assert seeds(drawn.prompt) == [5]


def test_marks_of_a_conversation_take_the_images_in_order(corpus, tokenizer):
    turns = [("human", "<image>One?"), ("gpt", "A"), ("human", "Two <image> <image>?"), ("gpt", "B")]
    row = {
        "conversations": [{"from": who, "value": text} for who, text in turns],
        "images": ["3.png", "0.png", "1.png"],
    }
    (example,) = corpus([row], "targets").examples()
    (response,) = example.responses
    assert (seeds(example.prompt), seeds(response.ids)) == ([3], [0, 1])
    trained = [token for token, on in zip(response.ids, response.mask, strict=True) if on]
    assert tokenizer.decode(trained) == "A<|end|>B<|end|>"


def test_a_caption_is_the_answer_to_its_image(corpus, tokenizer, tmp_path, caplog):
    (folder := tmp_path / "photos").mkdir()
    shutil.move(tmp_path / "1.png", folder)
    write_rows(folder / "metadata.jsonl", [{"file_name": "1.png", "text": "Noise."}])
    (example,) = corpus(folder, "targets").examples()
    assert seeds(example.prompt) == [1] and tokenizer.decode(example.responses[0].ids) == "Noise.<|end|>"
    assert not caplog.text


def _whole(image):
    return [*parts({"type": "image", "image": image}), {"role": "assistant", "content": "Yes"}]


@pytest.mark.parametrize(
    "row",
    [
        ROW | {"rejected": "Yes", "images": ["0.png"], "rejected_images": ["2.png"]},
        {"chosen": _whole("0.png"), "rejected": _whole("2.png")},
    ],
)
def test_the_sides_of_a_pair_may_differ_only_in_their_images(row, corpus):
    def sequences(examples):
        return [response.context(e.prompt) + response.ids for e in examples for response in e.responses]

    alone = corpus([{"prompt": "Why?", "completion": "Yes", "image": f"{seed}.png"} for seed in (0, 2)], "targets")
    (pair,) = corpus([row]).examples()
    assert sequences([pair]) == sequences(alone.examples()) == sequences(corpus([row], "labels").examples())
    assert [response.trained for response in pair.responses] == [4, 4]


def test_two_images_never_merge_and_one_image_is_held_once(corpus):
    first, second, again = corpus([ROW | {"image": f"{seed}.png"} for seed in (0, 1, 0)]).examples()
    assert list(map(int, first.prompt)) == list(map(int, second.prompt))
    _, row, _ = build_forest([example.prompt for example in (first, second, again)])
    assert sorted(seeds(row)) == [0, 1]
    keys = [sequence_key(example.prompt, example.responses[0]) for example in (first, second, again)]
    assert keys[0] == keys[2] != keys[1]
    assert pickle.loads(pickle.dumps(first)) == Example.from_row(first.to_row()) == first != second


@pytest.mark.parametrize("max_length", range(20, 130, 9))
def test_truncation_keeps_every_image_whole(max_length, corpus, tokenizer):
    row = ROW | {"prompt": f"{'a' * 70}<image>{'b' * 70}<image>{'c' * 70}", "images": ["0.png", "2.png"]}
    found = corpus([row, ROW], max_length=max_length, max_dropped=1).examples()
    assert len(found) == 2 or max_length < 80
    for example in found[:-1]:
        assert len(example.prompt) + example.longest_response <= max_length and seeds(example.prompt) == [0, 2]
        text = decode_with_marks(tokenizer, example.prompt)
        assert text.count("<|vision_start|><image:") == text.count("><|vision_end|>") == 2 and "pad" not in text


def test_a_completion_is_cut_before_an_image(corpus):
    (example,) = corpus([ROW | {"image": "0.png"}]).examples()
    ((start, image),) = images_in(example.prompt)
    assert len(Response(example.prompt).cut(start + image.length - 1).ids) == start


def test_unusable_images_are_counted_with_their_rows(corpus, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 5000)
    (tmp_path / "cut.png").write_bytes(file_of(picture(7))[:200])
    (tmp_path / "text.png").write_text("Not found")
    picture(8, 100, 100).save(tmp_path / "large.png")
    names = ["0.png", "gone.png", "cut.png", "text.png", "large.png", "https://example.invalid/a.png"]
    rows = [*(ROW | {"image": name} for name in names), ROW | {"prompt": "<image><image>", "image": "0.png"}]
    with pytest.raises(UserError, match=r"6 of 7 rows are unusable: 2 broken image \(first at .*line 3: 'cut.png"):
        corpus(rows)
    dropped = corpus(rows, max_dropped=1).summary()["dropped"]
    assert sorted(dropped.values()) == [1, 1, 1, 1, 2] and "missing image (first at" in caplog.text


def test_the_token_cache_follows_the_image_files(corpus, tmp_path, caplog):
    rows = [ROW | {"image": "0.png"}, ROW | {"image": "later.png"}]
    assert [seeds(example.prompt) for example in corpus(rows).examples()] == [[0]]
    (table,) = (tmp_path / "cache").rglob("*.arrow")
    written = table.stat().st_mtime_ns
    shutil.rmtree(tmp_path / "cache" / "images-v1")
    assert [seeds(example.prompt) for example in corpus(rows).examples()] == [[0]]
    assert table.stat().st_mtime_ns == written
    picture(4).save(tmp_path / "0.png")
    picture(5).save(tmp_path / "later.png")
    examples = corpus(rows).examples()
    assert [seeds(example.prompt) for example in examples] == [[4], [5]] and "damaged" not in caplog.text
    picture(3).save(tmp_path / "0.png")
    with pytest.raises(UserError, match=r"0\.png has changed or is gone"):
        seeds(examples[0].prompt)


def test_an_address_is_fetched_only_if_asked_and_only_once(run, folder_of, tmp_path):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        rows = [ROW | {"image_url": f"http://127.0.0.1:{server.server_port}/1.png"}] * 2
        inspect = partial(run, "task=inspect", f"model.path={folder_of('qwen3_vl')}", rows=rows)
        with pytest.raises(UserError, match=r"data\.fetch_images=true"):
            inspect()
        assert not asked
        assert inspect("data.fetch_images=true").summary["data"]["train"]["images"] == 2
        server.shutdown()
    assert asked == ["/1.png"]


def test_a_text_model_refuses_images_unless_they_are_set_aside(corpus):
    rows = [ROW | {"image": "0.png"}, ROW | {"prompt": parts({"type": "image", "image": "0.png"})}]
    with pytest.raises(UserError, match=r"line 1 has an image, and the model takes only text.*columns\.images=none"):
        corpus(rows, tokenizer=TOKENIZER)
    examples = corpus(rows, tokenizer=TOKENIZER, columns=Columns(images="none")).examples()
    assert examples == corpus([ROW] * 2, tokenizer=TOKENIZER).examples()


def test_what_only_looks_like_an_image_part_stays_text(corpus):
    blocks = [{"type": "image", "image_url": "https://example.invalid/a.png", "content": ""}]
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "post", "arguments": {"content": blocks}}}]}
    rows = [{"messages": [{"role": "user", "content": "Post it."}, call], "extras": blocks}]
    for columns in (Columns(), Columns(images="none")):
        for given in (rows, [{"prompt": "Describe the page.", "completion": json.dumps(blocks)}]):
            (example,) = corpus(given, "targets", tokenizer=tiny_tokenizer(), columns=columns).examples()
            assert "example.invalid/a.png" in TOKENIZER.decode(example.responses[0].ids)


def test_a_rendered_prompt_gets_its_image_at_its_placeholder(corpus, tokenizer):
    render = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
    rows = [
        {"prompt": prompt, "image": "1.png"} for prompt in (render(parts({"type": "image"})), parts({"type": "image"}))
    ]
    (rendered,), (plain,) = (corpus([row], "prompts").examples() for row in rows)
    assert rendered.prompt == plain.prompt and seeds(plain.prompt) == [1]
    with pytest.raises(UserError, match="no place for its image"):
        corpus([{"prompt": render(parts()), "image": "1.png"}], "prompts")


def test_a_place_without_an_image_is_counted(corpus):
    rows = [ROW | {"prompt": "<image>Why?", "image": image} for image in ("0.png", None)]
    assert corpus(rows, max_dropped=1).summary()["dropped"] == {"missing image": 1}


def test_bos_is_added_as_the_processor_adds_it(corpus, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llava"), tmp_path / "llava")
    (template := folder / "chat_template.jinja").write_text(template.read_text().replace("{{ bos_token }}", ""))
    own = AutoTokenizer.from_pretrained(folder, add_bos_token=True)
    own.save_pretrained(folder)
    asked = {"add_generation_prompt": True, "tokenize": True}
    (expected,) = AutoProcessor.from_pretrained(folder).apply_chat_template([user(picture(1), "Why?")], **asked)
    tokenizer = ModelFiles(str(folder), "model.path").tokenizer()
    (example,) = corpus([ROW | {"prompt": parts({"type": "image"}), "image": "1.png"}], tokenizer=tokenizer).examples()
    assert list(map(int, example.prompt)) == expected and expected[0] == own.bos_token_id


def test_a_subset_holds_marks_and_base64_does_not_count_as_text(corpus, monkeypatch):
    monkeypatch.setattr("data.reading.rows.MAX_ROW_CHARS", 200)
    examples = corpus([ROW | {"prompt": f"Why {at}?", "figure": URL} for at in range(5)], max_examples=2).examples()
    assert [seeds(example.prompt) for example in examples] == [[1], [1]]


@pytest.mark.parametrize("other", ["screenshot", "reference_image"])
def test_two_columns_of_images_need_a_choice(other, corpus):
    rows = [ROW | {"photo": "0.png", other: "1.png"}]
    with pytest.raises(UserError, match=r"data\.columns\.images=photo"):
        corpus(rows)
    assert seeds(corpus(rows, columns=Columns(images=other)).examples()[0].prompt) == [1]


def test_a_template_that_only_the_processor_has_is_taken(corpus, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llava"), tmp_path / "llava")
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (example,) = corpus(
        [ROW | {"image": "1.png"}], tokenizer=ModelFiles(str(folder), "model.path").tokenizer()
    ).examples()
    assert (
        list(map(int, example.prompt))
        == plain_inputs(folder_of("llava"), [user(picture(1), "Why?")]).input_ids[0].tolist()
    )


def _turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # it is shown turned clockwise
    return file_of(Image.fromarray(np.array([[[255, 0, 0]], [[0, 0, 255]]], np.uint8)), exif=exif)


def _palette():
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([0, 0, 0, 255, 0, 0])
    return file_of(image, "GIF", transparency=0)


WHITE, RED, BLUE = [255] * 3, [255, 0, 0], [0, 0, 255]
VIEWED = {
    "EXIF": (_turned(), [BLUE, RED]),
    "alpha": (file_of(Image.frombytes("RGBA", (2, 1), bytes([0, 0, 0, 0, *RED, 255]))), [WHITE, RED]),
    "grey with alpha": (file_of(Image.frombytes("LA", (2, 1), bytes([0, 0, 0, 255]))), [WHITE, [0] * 3]),
    "a palette": (_palette(), [WHITE, RED]),
    "CMYK": (file_of(Image.frombytes("CMYK", (2, 1), bytes([0] * 4 + [0, 255, 255, 0])), "TIFF"), [WHITE, RED]),
    "16 bits": (file_of(Image.fromarray(np.array([[65535, 32768]], np.uint16))), [WHITE, [128] * 3]),
}


@pytest.mark.parametrize("name", VIEWED)
def test_a_file_is_decoded_as_a_viewer_shows_it(name):
    content, expected = VIEWED[name]
    assert np.asarray(pictures.decode(content)).tolist() == [expected]


def test_a_format_that_needs_another_program_is_not_opened():
    with pytest.raises(Drop, match="broken"):
        pictures.decode(file_of(picture(0), "EPS"))
