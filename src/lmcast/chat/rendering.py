"""Renders a conversation with its model's template, and notes where the answer then stands."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lmcast.chat.branches import Render, shared_prefixes
from lmcast.chat.conversation import Conversation
from lmcast.chat.dialect import Dialect
from lmcast.chat.parts import PartReader, PromptText
from lmcast.chat.reader import AnswerForm
from lmcast.chat.rewriting import template_messages, template_variables
from lmcast.chat.thoughts import Phase
from lmcast.errors import OptionError
from lmcast.text.template import Message, checked_message

# Put after a message that is continued, to find where its text ends. Its space shows whether the
# template trims the text.
_CUT = f"{secrets.randbits(96)} "


def render_conversation(
    conversation: Conversation, dialect: Dialect, parts: PartReader
) -> PromptText:
    """Return a conversation's text, in which special tokens come only from the template."""
    conversation, last = _without_empty_answer(conversation)
    messages = [parts.message(message) for message in template_messages(conversation, dialect)]
    if parts.images and not dialect.takes_parts:
        return PromptText("", parts.images)  # opening an image will say why it cannot be read
    variables = parts.escape(template_variables(conversation, dialect))

    def render(messages: Sequence[Message], opens_answer: bool) -> str:
        given = variables if opens_answer else variables | {"add_generation_prompt": False}
        return dialect.template.render(messages, dialect.takes_parts, given)

    marks, use = dialect.thought_marks, conversation.tool_use
    form = AnswerForm(
        marks,
        tool_use=use,
        notations=dialect.notations if use.tools else (),
        tokens=dialect.marked_tokens(with_calls=bool(use.tools)),
        may_think=conversation.effort != "none" or bool(variables["enable_thinking"]),
        inlines_thought=conversation.inlines_thought,
    )
    if conversation.continues:
        text, form = _continued(messages, render, form)
        return PromptText(text, parts.images, form, partial(_earlier, text, messages[:-1], render))
    text = render(messages, True)
    phase = marks.phase_after(text) if marks else Phase.START
    if marks and (thought := last.get("reasoning_content")):  # the answer goes on with its thought
        if phase is Phase.AFTER_THOUGHT:
            raise _refusal("a thought cannot be continued while thinking is turned off")
        text += (marks.opening if phase is Phase.START else "") + parts.escape(thought)
        phase = Phase.THOUGHT
    prefixes = partial(shared_prefixes, text, messages, render)
    return PromptText(text, parts.images, replace(form, phase=phase), prefixes)


def _without_empty_answer(conversation: Conversation) -> tuple[Conversation, Message]:
    """Take off a message that is to be continued but has no text yet, and return that too."""
    if not conversation.continues:
        return conversation, {}
    *earlier, given = conversation.messages
    last = checked_message(len(earlier), given)
    if last["role"] != "assistant" or last.get("tool_calls"):
        raise _refusal("only an assistant's message without tool calls can be continued")
    if last["content"]:
        return conversation, {}
    return replace(conversation, messages=earlier, continues=False), last


def _continued(
    messages: Sequence[Message], render: Render, form: AnswerForm
) -> tuple[str, AnswerForm]:
    """Return the text of a conversation up to the end of its last message's text."""
    *earlier, last = messages
    content = last["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    begun = "".join(part.get("text", "") for part in parts)
    if (marks := form.marks) and begun.lstrip().startswith(marks.opening.strip()):
        if marks.end not in begun:  # the client has opened the thought in the text
            header = render(earlier, True)
            if marks.phase_after(header) is Phase.THOUGHT:
                header = header[: header.rindex(marks.opening.strip())]
            return header + begun, replace(form, phase=Phase.THOUGHT)
        begun = begun.partition(marks.end)[2].lstrip()

    cut = content + _CUT if isinstance(content, str) else [*parts, {"type": "text", "text": _CUT}]
    text, found, rest = render([*earlier, {**last, "content": cut}], False).partition(_CUT.strip())
    if not found:
        raise _refusal("the chat template does not write the text of the last message")
    if not rest.startswith(" "):
        text, begun = text.rstrip(), begun.rstrip()
    return text, replace(form, phase=Phase.TEXT if begun else Phase.AFTER_THOUGHT, begun=begun)


def _earlier(text: str, messages: Sequence[Message], render: Render) -> set[str]:
    return {text, *(shared_prefixes(text, messages, render) if messages else ())}


def _refusal(reason: str) -> OptionError:
    return OptionError("continue_final_message", reason)
