// The elements that show messages, attachments and the list of chats.

import { titleOf } from "./chat.js";
import { copyButton, element, quietButton } from "./dom.js";
import { showMarkdown } from "./markdown.js";

const ENDINGS = {
  stopped: "You stopped this answer.",
  limit: "This answer was cut off at the most tokens that the settings allow.",
  context: "This answer was cut off, because the model's context is full.",
  broken: "This answer was cut off before it was finished.",
};

const picture = ({ name, url }) => element("img", { src: url, alt: name });

export function questionView(message, { isBusy, edit }) {
  const text = message.text && element("p", { className: "said" }, message.text);
  const button = quietButton("Edit", edit, { disabled: isBusy });
  return element("article", { className: "user" }, ...message.images.map(picture), text, button);
}

/** Returns a form for a question whose new text so far is its `edited`. */
export function editorView(message, { isBusy, typed, cancel, save }) {
  const field = element("textarea", { value: message.edited, ariaLabel: "Edited text", rows: 2 });
  field.oninput = () => typed(field.value);
  const buttons = [
    element("button", { className: "primary", disabled: isBusy }, "Save"),
    element("button", { type: "button", onclick: cancel }, "Cancel"),
  ];
  const form = element("form", {}, field, element("div", { className: "row" }, ...buttons));
  form.onsubmit = (event) => {
    event.preventDefault();
    save();
  };
  return element("article", { className: "user" }, ...message.images.map(picture), form);
}

/** Returns an answer's element. Its `update` shows what has come since, and for how long. */
export function answerView(message, { isBusy, isRunning, regenerate }) {
  const [summary, thought, speed] = ["summary", "div", "small"].map((tag) => element(tag));
  const folded = element("details", {}, summary, thought);
  const text = element("div", { className: "markdown" });
  const progress = isRunning && element("p", { className: "progress", role: "status" });
  const ending = !isRunning && ENDINGS[message.ending];
  const buttons = [copyButton(() => message.text), quietButton("Regenerate", regenerate, { disabled: isBusy })];
  const view = element(
    "article",
    { className: "assistant" },
    progress,
    folded,
    text,
    ending && element("p", { className: "notice" }, ending),
    element("div", { className: "row" }, ...(isRunning ? [] : buttons), speed),
  );
  view.update = (seconds = 0) => {
    folded.hidden = !message.thought;
    summary.textContent = isRunning && !message.text ? "Thinking…" : "Thought";
    thought.textContent = message.thought;
    speed.textContent = message.speed;
    showMarkdown(text, message.text);
    if (!progress) return;
    progress.hidden = Boolean(message.text || message.thought);
    progress.textContent = `Reading the prompt…${seconds >= 1 ? ` ${Math.floor(seconds)} s` : ""}`;
  };
  view.update();
  return view;
}

export function droppedView() {
  const text = "The context is full, so the turns above were dropped. The model no longer sees them.";
  return element("p", { className: "notice dropped" }, text);
}

export function attachmentView(image, remove) {
  return element("li", {}, picture(image), quietButton("Remove", remove, { ariaLabel: `Remove ${image.name}` }));
}

export function chatListView(chat, { isCurrent, open, remove }) {
  const title = titleOf(chat);
  return element(
    "li",
    { ariaCurrent: isCurrent ? "true" : null },
    element("button", { className: "title", title, onclick: open }, title),
    quietButton("×", remove, { ariaLabel: "Delete chat" }),
  );
}
