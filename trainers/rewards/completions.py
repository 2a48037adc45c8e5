"""A reply for a function whose signature does not tell whether it expects a string or a list of messages."""

from typing import Any

from data.layouts.turns import turn


class TextOrMessages(str):
    """The reply's text, whose first and last character also answer as its message: `reply[0]["content"]`."""

    def __getitem__(self, at: Any) -> str:
        if isinstance(at, int) and at in (0, -1):
            end = _CharacterOrMessage(self[:1] if at == 0 else self[-1:])
            end.message = turn("assistant", str(self))
            return end
        return super().__getitem__(at)


class _CharacterOrMessage(str):
    message: dict[str, Any]

    def __getitem__(self, at: Any) -> Any:
        return self.message[at] if isinstance(at, str) else super().__getitem__(at)

    def __contains__(self, part: Any) -> bool:
        return part in self.message or super().__contains__(part)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)
