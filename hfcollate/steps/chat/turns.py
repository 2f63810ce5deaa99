"""How a template opens and ends an assistant's turn, learnt by rendering a few tiny chats."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from hfcollate.steps.chat import ChatError
from hfcollate.steps.chat.cells import parse
from hfcollate.steps.chat.messages import Message
from hfcollate.steps.chat.outline import ARGUMENTS, STAND_IN, stand_in

TAG = r"<[^<>\n]{1,60}>|\[/?[A-Z_]{2,60}\]"  # what looks like a control token, whether or not the vocabulary has it

_CALL_ID = "probe0001"  # Mistral's templates insist on nine characters
_NAME, _BEFORE, _ANSWER, _AFTER, _OTHER = map(stand_in, range(1, 6))
_NO_CONTENT: list[Message] = [{}, {"content": ""}, {"content": None}]
_REASONED: list[Message] = [
    {"role": "assistant", "content": _OTHER, "reasoning_content": _ANSWER, "thinking": _ANSWER},
    {"role": "assistant", "content": f"<think>{_ANSWER}</think>{_OTHER}"},
]

PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Probe.",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "Key."}},
            "required": ["key"],
        },
    },
}


def _say(role: str, text: str = _OTHER) -> Message:
    answers = {"name": _NAME, "tool_call_id": _CALL_ID} if role == "tool" else {}
    return {"role": role, "content": text, **answers}


def _call(content: Message, arguments: Any, name: str = _NAME) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", **content, "tool_calls": [call]}


class Opening(NamedTuple):
    """What stands between a message and the answer after it."""

    anchor: str  # always there
    given: tuple[str, ...]  # each starts with the anchor; as far as a turn follows one, the model didn't write it


class Ending(NamedTuple):
    """What stands between an answer and whatever follows it."""

    closers: tuple[str, ...]  # any of these ends the turn
    bridge: str | None  # all of it


class Turns:
    """Each fact is learnt when a chat first needs it. `system` is the probes' system message, if they have one."""

    def __init__(self, render: Callable[..., str], tags: re.Pattern[str], system: str | None) -> None:
        self._render, self._tags = render, tags
        self._units = re.compile(rf"{tags.pattern}|\w+|.", re.DOTALL)
        self._start = [] if system is None else [_say("system", system)]
        self.opening = functools.cache(self._opening)
        self.ending = functools.cache(self._ending)
        text = render([*self._start, _say("user", _BEFORE), _say("assistant", _ANSWER)])
        if not 0 <= text.find(_BEFORE) < text.find(_ANSWER):
            raise ChatError(
                "the chat template leaves out the text of a plain question and answer; it may be a processor's, "
                "which wants a list of parts. Set a tokenizer.chat_template that takes text."
            )

    def shared(self, first: str, *others: str) -> str:
        """The start that all have in common, which never ends inside a word or a tag."""
        for other in others:
            size = 0
            for unit, theirs in zip(self._units.finditer(first), self._units.finditer(other), strict=False):
                if unit[0] != theirs[0]:
                    break
                size = unit.end()
            first = first[:size]
        return first

    @functools.cached_property
    def header(self) -> Opening | None:
        """The opening without the end of the message before it."""
        opening = self.opening("user")
        if opening is None:
            return None
        whole = opening.anchor
        closing = self.shared(self._after([_say("user", _BEFORE)], _BEFORE) or "", whole)
        if self._always_prompts:
            closing = next((closer for closer in self.ending("user", False).closers if whole.startswith(closer)), "")
        if not whole[len(closing) :].strip():
            return None
        return Opening(whole[len(closing) :], tuple(given[len(closing) :] for given in opening.given))

    @functools.cached_property
    def continues(self) -> bool:
        """Whether an answer that follows another gets no header."""
        bridge = self.ending("assistant", False).bridge
        for closer in self.ending("user", False).closers:
            bridge = bridge and bridge.replace(closer, "")
        return bridge is not None and not bridge.strip()

    @functools.cached_property
    def boundaries(self) -> str:
        """All the text that parts one plain turn from the next."""
        opening, endings = self.opening("user"), (self.ending("user", False), self.ending(None, False))
        return "\n".join([*(opening.given if opening else ()), *(ending.bridge or "" for ending in endings)])

    def _opening(self, role: str | None) -> Opening | None:
        """After a message of `role`, or at the chat's start."""
        answer = _say("assistant", _ANSWER)
        if role is None:
            before = []
        elif role == "system":
            before = [_say(role, _BEFORE)]
        elif role in ("user", "developer"):
            before = [*self._start, _say(role, _BEFORE)]
        else:
            before = [*self._start, _say("user"), self._sample_call(_NAME) or _say("assistant"), _say(role, _BEFORE)]
        written = self._gaps_before(before, [answer], [answer, _say("user"), _say("assistant")])
        if not written:
            return None
        others = [[other] for other in (*_REASONED, self._sample_call(_ANSWER)) if other]
        prompted = self._try(before, prompt=True)
        prompts = [_last_gap(prompted)] if _BEFORE in prompted else []
        anchor = self.shared(*prompts, *written, *self._gaps_before(before, *others))
        if not prompts or (prompted == self._try(before) and prompts[0].strip() != written[0].strip()):
            return Opening(anchor, tuple(written))  # no generation prompt says where the model takes over
        # What continues the generation prompt is the model's to write. What departs from it can't be.
        return Opening(anchor, (*prompts, *(text for text in written if self.shared(*prompts, text) != prompts[0])))

    def _gaps_before(self, before: list[Message], *sequels: list[Message]) -> list[str]:
        """The template's text between `before` and the answer that starts each sequel."""
        gaps = []
        for sequel in sequels:
            text = self._try([*before, *sequel])
            start = text.find(_BEFORE) if before else 0
            head, answered, _ = text[start:].partition(_ANSWER)
            if start >= 0 and answered:
                gaps.append(_last_gap(head))
        return gaps

    def _ending(self, role: str | None, called: bool) -> Ending:
        """Before a message of `role`, or at the chat's end. `called` is whether the answer calls tools."""
        answer, mark = (self._sample_call(_NAME), _NAME) if called else (_say("assistant", _ANSWER), _ANSWER)
        if answer is None:
            return Ending((), None)
        chat = [_say("user"), answer]
        last = self._after(chat, mark, to_end=called)
        bridge = self._after([*chat, _say(role or ("tool" if called else "user"), _AFTER)], mark, to_end=called)
        own = last if role is None else bridge
        if own is None:
            return Ending((), None)
        both = self.shared(last or "", bridge or "") if bridge is not None else own
        if called:  # the arguments vary, so only a tag can be looked for
            ends_itself = own != "" and (last or "").strip() == both.strip() and self.ending(None, False).closers
            closers = self._tags.findall(both)[-1:] if ends_itself else self._first_tag(own[len(both) :])
            return Ending(tuple(closers), None)
        if both.strip() and not self._always_prompts:
            return Ending((both.strip(),), own)
        return Ending(tuple(self._first_tag(own)), own)  # the last turn's own token, or the next role's

    @functools.cached_property
    def _always_prompts(self) -> bool:
        """Whether the assistant's header comes with every user message, or ends every chat."""
        asked = self._after([_say("user", _BEFORE)], _BEFORE)
        answered = self._after([_say("user", _BEFORE), _say("assistant", _ANSWER)], _BEFORE)
        return asked is not None and answered is not None and asked.strip() == answered.strip()

    def fit_calls(self, message: Message, where: str) -> Message:
        """A message with tool calls, with its arguments and its lack of content in a form that the template shows."""
        contents, takes_dict, takes_text = self._call_forms
        if not contents:  # the template shows no calls, which the skeleton will report
            return {"content": ""} | message
        if not message.get("content"):
            given = {"content": ""} if "content" in message else {}
            message = {key: value for key, value in message.items() if key != "content"}
            message |= given if given in contents else contents[0]
        calls = []
        for call in message["tool_calls"]:
            arguments = call["function"]["arguments"]
            decoded = parse(arguments, f"'arguments' in {where}")
            if not (isinstance(arguments, str) and takes_text):
                arguments = decoded if takes_dict else json.dumps(decoded, ensure_ascii=False)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        return message | {"tool_calls": calls}

    @functools.cached_property
    def _call_forms(self) -> tuple[list[Message], bool, bool]:
        """The ways to have no content in which a call shows, and whether its arguments may be a dict, or a string."""
        forms = [
            (content, *(self._try([*self._start, _say("user"), _call(content, arguments)]) for arguments in both))
            for both in [(ARGUMENTS, json.dumps(ARGUMENTS))]
            for content in _NO_CONTENT
        ]
        shown = [form for form in forms if _NAME in form[1] or _NAME in form[2]]
        if not shown:
            return [], False, False
        _, from_dict, from_text = shown[0]
        takes_dict = _NAME in from_dict and repr(ARGUMENTS) not in from_dict  # Python's notation is not JSON
        return [form[0] for form in shown], takes_dict, from_text == from_dict or not takes_dict

    def _sample_call(self, name: str) -> Message | None:
        contents, takes_dict, _ = self._call_forms
        return _call(contents[0], ARGUMENTS if takes_dict else json.dumps(ARGUMENTS), name) if contents else None

    def _first_tag(self, text: str) -> list[str]:
        found = self._tags.match(text.lstrip())
        return [found[0]] if found else []

    def _after(self, chat: list[Message], mark: str, to_end: bool = False) -> str | None:
        """The text from `mark` to the next stand-in or, with `to_end`, past a call's repeated name."""
        _, found, rest = self._try([*self._start, *chat]).partition(mark)
        if not found or (chat[-1].get("content") == _AFTER and _AFTER not in rest):
            return None
        return rest.partition(_AFTER)[0] if to_end else STAND_IN.split(rest, 1)[0]

    def _try(self, chat: list[Message], prompt: bool = False) -> str:
        """Nothing, if the template refuses this probe: it will refuse such a chat too."""
        try:
            return self._render(chat, prompt)
        except ChatError:
            return ""


def _last_gap(text: str) -> str:
    return STAND_IN.split(text)[-1].rpartition(_CALL_ID)[2]
