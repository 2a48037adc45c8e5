"""Token rules, on plain text and through the chat templates of the common model families."""

import pytest

from data.tokens.endings import stop_token_ids
from data.tokens.installing import CHATML
from tests.data.samples import (
    FAMILIES,
    GPT2,
    SMOL,
    assistant,
    byte_tokenizer,
    family_tokenizer,
    pair,
    prefix_space_tokenizer,
    system,
    trained_text,
    user,
)
from trainers.models.tiny import tiny_tokenizer

WITH_TEMPLATE = ["tiny", *FAMILIES, "prefix_space", pytest.param(SMOL, marks=pytest.mark.hub)]
on_text = pytest.mark.parametrize(
    "tokenizer",
    ["tiny", "qwen2_5", "llama3", *(pytest.param(name, marks=pytest.mark.hub) for name in (GPT2, SMOL))],
    indirect=True,
)
on_chat = pytest.mark.parametrize("tokenizer", WITH_TEMPLATE, indirect=True)


@pytest.fixture
def tokenizer(request, hub_tokenizer):
    name = request.param
    if name == "prefix_space":
        return prefix_space_tokenizer("{{ bos_token }}" + CHATML)
    if name in FAMILIES:
        return family_tokenizer(name)
    return tiny_tokenizer() if name == "tiny" else hub_tokenizer(name)


def chat_pair(turns, chosen="good", rejected="bad"):
    return pair(turns, [assistant(chosen)], [assistant(rejected)])


def generation_ids(tokenizer, turns):
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True)["input_ids"]


def stop_id(tokenizer):
    return stop_token_ids(tokenizer)[-1]


@pytest.mark.parametrize(("tokenizer", "stop"), [(name, f[2]) for name, f in FAMILIES.items()], indirect=["tokenizer"])
def test_the_stop_tokens_are_eos_and_the_templates_own(tokenizer, stop):
    assert set(tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer))) == {tokenizer.eos_token, stop}


@on_text
def test_text_has_one_bos_where_the_tokenizer_adds_it_and_one_trained_eos(tokenizer, load):
    spelled = pair("Q", " good" + tokenizer.eos_token, " bad")
    for example in load([pair("Q", " good", " bad"), spelled]).examples():
        assert example.prompt == tokenizer("Q")["input_ids"]
        for response, text in zip(example.responses, (" good", " bad"), strict=True):
            assert response.ids == [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
            assert response.mask is None


@on_chat
def test_a_chat_has_at_most_one_bos_and_one_trained_end_token(tokenizer, load):
    (example,) = load([chat_pair([user("Q")])]).examples()
    if tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id:
        assert example.prompt[0] == tokenizer.bos_token_id not in example.prompt[1:]
    for response in example.responses:
        assert [
            token for token in response.ids if token in tokenizer.all_special_ids or token == stop_id(tokenizer)
        ] == [stop_id(tokenizer)]
        assert response.mask is None


@on_text
def test_a_prompts_last_space_stays_in_the_prompt_on_both_sides(tokenizer, load):
    (example,) = load([pair("It costs ", "46", "$46")]).examples()
    assert example.prompt == tokenizer("It costs ")["input_ids"]
    wholes = [example.prompt + response.ids for response in example.responses]
    assert tokenizer.batch_decode(wholes, skip_special_tokens=True) == ["It costs 46", "It costs $46"]


@on_chat
def test_completions_follow_the_ids_that_generation_sees_and_lose_no_text(tokenizer, load):
    turns = [user("Hello"), assistant("<think>\nso\n</think>\n\nHi"), user("It costs ")]
    (example,) = load([chat_pair(turns, "46", "$46")]).examples()
    assert example.prompt == generation_ids(tokenizer, turns)
    for response, text in zip(example.responses, ("46", "$46"), strict=True):
        whole = tokenizer.decode(example.prompt + response.ids)
        if tokenizer.decode(example.prompt).endswith("<think>\n"):
            assert whole.endswith(f"<think>\n\n</think>\n\n{text}{tokenizer.eos_token}")
        else:
            assert whole == tokenizer.decode(
                tokenizer.apply_chat_template([*turns, assistant(text)], return_dict=True)["input_ids"]
            )


@pytest.mark.parametrize("tokenizer", ["qwen3", "deepseek_r1_distill"], indirect=True)
def test_reasoning_is_trained_and_opened_once(tokenizer, texts):
    reasoning = "<think>\nTwo and two.\n</think>\n\nFour"
    ((prompt, chosen, _),) = texts([chat_pair([user("Q")], reasoning)])
    assert reasoning + tokenizer.eos_token in prompt + chosen
    assert (prompt + chosen).count("<think>") == 1


@on_chat
def test_hh_is_split_at_the_last_turn_and_not_at_the_common_prefix(tokenizer, load):
    start = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Fruit?\n\nAssistant:"
    raw = {"chosen": start + " An apple", "rejected": start + " An apricot"}
    turns = [user("Hi"), assistant("Hello"), user("Fruit?")]
    assert load([raw]).examples() == load([chat_pair(turns, "An apple", "An apricot")]).examples()


@on_text
def test_an_hh_prompt_plus_its_completions_rebuilds_both_texts(tokenizer, texts):
    start = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Fruit?\n\nAssistant:"
    completions = [" An apple\n\nAssistant: or two", " An apricot"]
    ((prompt, *rest),) = texts([{"chosen": start + completions[0], "rejected": start + completions[1]}], chat=False)
    assert prompt.removeprefix(tokenizer.bos_token or "") == start
    assert rest == [completion + tokenizer.eos_token for completion in completions]


@on_text
def test_explicit_and_implicit_text_prompts_give_the_same_ids(tokenizer, load):
    implicit = {"chosen": "The sky is blue.", "rejected": "The sky is black."}
    assert load([implicit]).examples() == load([pair("The sky is", " blue.", " black.")]).examples()


@on_chat
def test_explicit_and_implicit_chat_prompts_give_the_same_ids(tokenizer, load):
    turns = [user("Hi"), assistant("Hello"), user("Q")]
    implicit = {"chosen": [*turns, assistant("good")], "rejected": [*turns, assistant("bad")]}
    rows = {"implicit": [implicit], "both": [implicit | {"prompt": "Hi"}], "explicit": [chat_pair(turns)]}
    first, *others = load(rows).examples()
    assert others == [first, first]


@on_text
def test_a_prompt_that_fills_the_length_is_trimmed_and_counted(tokenizer, load):
    corpus = load([pair("word " * 100 + "end")], max_length=32)
    (example,) = corpus.examples()
    assert len(example.prompt) + example.longest_response == 32
    assert tokenizer.decode(example.prompt).endswith("word end")
    assert all(response.ids[-1] == tokenizer.eos_token_id for response in example.responses)
    assert corpus.summary()["truncated"] == 1


@on_chat
def test_a_chat_prompt_that_fills_the_length_keeps_its_frame(tokenizer, load):
    short = generation_ids(tokenizer, [user("zzz")])
    length = len(short) + 40
    corpus = load([chat_pair([user("word " * 200 + "zzz")])], max_length=length)
    (example,) = corpus.examples()
    assert len(example.prompt) + example.longest_response == length
    before, _, after = tokenizer.decode(short).rpartition("zzz")
    text = tokenizer.decode(example.prompt)
    assert text.startswith(before) and text.endswith("word zzz" + after)
    assert all(stop_id(tokenizer) in response.ids for response in example.responses)
    assert corpus.summary()["truncated"] == 1


@on_text
def test_a_long_completion_leaves_the_short_one_whole(tokenizer, texts):
    ((_, short, long),) = texts([pair("Q", " ok", " no" * 100)], max_length=32)
    assert short == " ok" + tokenizer.eos_token
    assert long and (" no" * 100).startswith(long)


@on_chat
def test_a_long_chat_completion_leaves_the_short_one_whole(tokenizer, load):
    rows, prompt = [chat_pair([user("Q")], "ok", "no " * 100)], generation_ids(tokenizer, [user("Q")])
    (whole,) = load(rows).examples()
    (cut,) = load(rows, max_length=len(prompt) + 32, max_prompt_length=len(prompt)).examples()
    assert (cut.prompt, cut.responses[0]) == (prompt, whole.responses[0])
    assert cut.responses[1].ids == whole.responses[1].ids[:32]


@on_chat
def test_sft_trains_every_assistant_turn_after_its_generation_prompt_and_nothing_else(tokenizer, load):
    turns = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2"), user("Q3"), assistant("A3")]
    contexts, trained = [], ""
    for example in load([{"messages": turns}], "targets").examples():
        (response,) = example.responses
        mask = response.mask or [True] * len(response.ids)
        starts = [at for at in range(len(mask)) if mask[at] and not (at and mask[at - 1])]
        contexts += [example.prompt + response.ids[:at] for at in starts]
        trained += trained_text(tokenizer, response)
    assert contexts == [generation_ids(tokenizer, turns[:at]) for at in (1, 3, 5)]
    stop = tokenizer.decode([stop_id(tokenizer)])
    said = "".join(trained.replace("<think>", "").replace("</think>", "").split())
    assert said == f"A1{stop}A2{stop}A3{stop}"


@pytest.mark.parametrize("tokenizer", ["tiny", "qwen2_5", "llama3", "gemma3", "mistral"], indirect=True)
def test_an_overlong_conversation_loses_its_oldest_turns_and_keeps_its_system_turn(tokenizer, load):
    old = [message for n in range(6) for message in (user(f"Question {n}"), assistant(f"Answer {n}"))]
    kept = [system("Be brief."), *old[-2:], user("Last")]
    (expected,) = load([chat_pair(kept)]).examples()
    length = len(expected.prompt) + expected.longest_response + 3
    (example,) = load([chat_pair([kept[0], *old, kept[-1]])], max_length=length).examples()
    assert example.prompt == generation_ids(tokenizer, kept)
    assert example.responses == expected.responses and example.truncated


@pytest.mark.parametrize("tokenizer", ["tiny"], indirect=True)
def test_a_tokenizer_without_eos_is_refused(tokenizer, load):
    with pytest.raises(ValueError, match="no EOS token"):
        load([pair()], tokenizer=byte_tokenizer(eos=None))
