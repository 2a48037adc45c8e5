"""Images that a tool, an environment or an agent shows to the model, and those that a judge is shown."""

import io
import json
import sys
from pathlib import Path

import httpx
import pytest
import torch
from PIL import Image

from data import pictures
from data.image_store import images_of, picture_of
from data.images import MARK, images_in
from data.reading.images import content_of
from data.tokens.installing import allow_tools
from data.tokens.tokenizer import decode_with_marks
from pipeline.rollouts import files
from tests.agents.scripted import call, play, results
from tests.images.families import load, picture, processor_of
from tests.images.test_families import loaded
from trainers.models.files import ModelFiles
from trainers.rewards.judge_client import JudgeClient

URL = pictures.data_url(pictures.encode(picture(1)))


@pytest.fixture
def tokenizer(folder_of):
    allow_tools(made := ModelFiles(str(folder_of("qwen3_vl")), "model.path").tokenizer())
    return made


def shown(turn):
    return [picture_of(image.digest).tobytes() for _, image in images_in(turn.input.ids)]


def look(form: str):
    """Looks.

    Args:
        form: How the picture is given.
    """
    forms = {"pil": picture(1), "path": [{"type": "image", "image": "1.png"}], "mark": f"<image:{'0' * 32}>"}
    return forms.get(form, [{"type": "text", "text": "Here: "}, {"type": "image", "image": picture(1)}])


@pytest.mark.parametrize("form", ["pil", "parts"])
def test_a_tools_image_is_trained_on_as_a_plain_pass_sees_it(form, tokenizer, folder_of, tmp_path):
    with images_of(tmp_path / "cache", tmp_path / "run"):
        (episode,) = play([call("look", form=form), "Noise."], tools=[look], tokenizer=tokenizer)
        assert list(map(shown, episode.turns)) == [[], [picture(1).tobytes()]]
        assert len(list((tmp_path / "run" / "images").rglob("*.png"))) == 1
        folder, expected = folder_of("qwen3_vl"), 0
        for turn in episode.turns:
            text = MARK.sub("<|image_pad|>", decode_with_marks(tokenizer, turn.input.ids + turn.ids))
            images = [picture(1)] if shown(turn) else None
            inputs = processor_of(folder)(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
            log_probs = load(folder)(**inputs).logits[0, -len(turn.ids) - 1 : -1].log_softmax(1)
            expected += log_probs[range(len(turn.ids)), turn.ids].sum()
        torch.testing.assert_close(loaded(folder).executor.score([episode.to_example()])[0], expected)
    assert "<|vision_start|><|image_pad|><|vision_end|>" in text
    (line,) = json.loads(json.dumps(files._lines([episode])))
    assert files._episode(0, line, episode.row, tokenizer).to_example() == episode.to_example()


def test_an_image_that_cannot_be_shown_costs_only_its_episode(tokenizer):
    by_path, spelled = play(
        *([call("look", form=form), "So."] for form in ("path", "mark")), tools=[look], tokenizer=tokenizer
    )
    assert results(by_path)[0] == str(look("path")) and not shown(by_path.turns[1])
    assert len(spelled.turns) == 1 and not spelled.finished
    (to_text_model,) = play([call("look", form="pil"), "So."], tools=[look])
    assert "takes only text" in results(to_text_model)[0]


def test_an_environment_and_an_agents_client_can_show_an_image(tokenizer):
    class Room:
        def reset(self, **row):
            return [{"type": "image", "image": picture(1)}]

    def agent(row, base_url):
        content = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "What?"}]
        request = {"messages": [{"role": "user", "content": content}]}
        httpx.post(f"{base_url}/chat/completions", json=request, trust_env=False).raise_for_status()

    for given in ({"environment": Room}, {"function": agent}):
        (episode,) = play(["Noise."], tokenizer=tokenizer, **given)
        assert shown(episode.turns[0]) == [picture(1).tobytes()]


@pytest.mark.slow
def test_an_mcp_servers_image_reaches_the_model(tokenizer, tmp_path):
    (tmp_path / "camera.py").write_text(
        "from mcp.server.mcpserver import Image, MCPServer\n\nserver = MCPServer('camera')\n\n\n@server.tool()\n"
        f"def look() -> Image:\n    return Image({str(tmp_path / '1.png')!r})\n\n\nserver.run()\n"
    )
    command = f"{Path(sys.executable).as_posix()} {(tmp_path / 'camera.py').as_posix()}"
    (episode,) = play([call("look"), "Noise."], mcp=command, tokenizer=tokenizer)
    assert shown(episode.turns[1]) == [picture(1).tobytes()]


def test_a_judge_gets_each_prompts_own_image(run, monkeypatch):
    async def answer(self, method, route, body, timeout):
        content, score = body["messages"][-1]["content"], 5
        if isinstance(content, list):
            score = Image.open(io.BytesIO(content_of(content[0]["image_url"]["url"]))).width // 8
        return httpx.Response(
            200, json={"choices": [{"message": {"content": f"Score: {score}"}, "finish_reason": "stop"}]}
        )

    monkeypatch.setattr(JudgeClient, "_request", answer)
    judge = ("reward=judge", "reward.url=http://127.0.0.1:9/v1", "reward.model=judge", "reward.rubric=Be right.")
    rows = [{"prompt": "Why?", "completion": "So", "image": name} for name in ("0.png", "2.png", None)]
    lines = run("task=score", *judge, rows=rows).lines("scores.jsonl")
    assert [line["reward"] for line in lines] == [0.3, 0.2, 0.5]
