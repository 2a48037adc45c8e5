"""Message formats that some templates require. A format is used only if the template fails without it."""

from data.images import MARK
from data.layouts.images import text_part
from data.layouts.tools import map_calls
from data.records import Message, Turns, to_json


def as_content_parts(turns: Turns) -> Turns:
    """Each turn's text as a list of parts, which is all that some vision models' templates show."""
    return [
        message if isinstance(text := message["content"], list) else message | {"content": [text_part(text)]}
        for message in turns
    ]


def marks_as_parts(message: Message) -> Message:
    """A turn with a part for each of its marks, as a processor's template takes it."""
    texts = MARK.split(message["content"])
    parts = [{"type": "image"} if at % 2 else text_part(text) for at, text in enumerate(texts) if text]
    return message | {"content": parts}


def with_ids(turns: Turns) -> Turns:
    """Give each call an id, and each result the id and name of its call. Unlabelled results match calls in order."""
    linked: Turns = []
    waiting: list[Message] = []
    for at, message in enumerate(turns):
        if "tool_calls" in message:
            # Mistral's templates take ids of nine letters or digits.
            calls = [{"id": f"c{at:04}n{number:03}"} | call for number, call in enumerate(message["tool_calls"])]
            message, waiting = message | {"tool_calls": calls}, list(calls)
        elif message["role"] == "tool" and waiting:
            by_id = [call for call in waiting if call["id"] == message.get("tool_call_id")]
            by_name = [call for call in waiting if call["function"]["name"] == message.get("name")]
            call = (by_id or by_name or waiting)[0]
            waiting.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        linked.append(message)
    return linked


def with_text_arguments(turns: Turns) -> Turns:
    """Each call's arguments as JSON text."""

    def with_text(call: Message) -> Message:
        arguments = call["function"].get("arguments")
        text = arguments if isinstance(arguments, str) else to_json(arguments)
        return call | {"function": call["function"] | {"arguments": text}}

    return [map_calls(message, with_text) for message in turns]
