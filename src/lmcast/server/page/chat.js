// A chat as it is stored, and how its next answer is fetched.
//
// A message is `{ role, text }`. A user's also has `images`, and an assistant's a `thought`, a
// `speed` and perhaps an `ending`, which says why it is not whole.

import { streamChat } from "./api.js";

// The errors after which a shorter history may be taken.
const TOO_MUCH = ["context_length_exceeded", "too_many_images", "body_too_large"];
// An answer that the context cuts is made again with less history, unless it had this share of it.
const ANSWER_SHARE = 0.25;

/** Returns an empty chat, with the model and the settings of an `earlier` one. */
export function newChat(earlier = {}) {
  return {
    id: crypto.getRandomValues(new Uint32Array(3)).join("-"),
    changed: Date.now(),
    model: earlier.model,
    system: earlier.system ?? "",
    sampling: { ...earlier.sampling }, // only what differs from the model's own
    messages: [],
    dropped: 0, // how many of the first messages the model no longer gets
    draft: { text: "", images: [] },
  };
}

export function titleOf(chat) {
  const first = chat.messages[0] ?? chat.draft;
  const title = first.text.trim().slice(0, 80) || first.images[0]?.name || "";
  return title && chat.isCopy ? `Before a change: ${title}` : title;
}

/** Fills in `answer`, the chat's last message, and calls `changed` as it grows. */
export async function fetchAnswer(chat, answer, { sampling, context, signal, changed }) {
  for (;;) {
    Object.assign(answer, { text: "", thought: "", speed: "" });
    const fields = { model: chat.model, messages: requestMessages(chat), ...sampling };
    try {
      const { reason, tokens } = await readAnswer(streamChat(fields, signal), answer, changed);
      if (reason !== "length") return (answer.ending = null);
      const isFull = tokens !== sampling.max_tokens;
      if (!(isFull && tokens < context * ANSWER_SHARE && dropOldTurns(chat))) {
        return (answer.ending = isFull ? "context" : "limit");
      }
    } catch (error) {
      if (!(TOO_MUCH.includes(error.code) && dropOldTurns(chat))) throw error;
    }
    changed();
  }
}

async function readAnswer(chunks, answer, changed) {
  let reason, tokens = 0, start;
  for await (const { choices, usage } of chunks) {
    const { content, reasoning_content: thought } = choices[0]?.delta ?? {};
    reason = choices[0]?.finish_reason ?? reason;
    if (!content && !thought && !usage) continue;
    answer.text += content ?? "";
    answer.thought += thought ?? "";
    start ??= performance.now();
    tokens = usage?.completion_tokens ?? tokens + 1;
    const rate = ((tokens - 1) * 1000) / Math.max(1, performance.now() - start);
    answer.speed = `${tokens} tokens, ${rate.toFixed(1)} tokens/s`;
    changed();
  }
  return { reason, tokens };
}

/** Drops a quarter of the earlier turns, and returns whether there were any. */
function dropOldTurns(chat) {
  const turns = (chat.messages.length - 2 - chat.dropped) / 2;
  chat.dropped += 2 * Math.ceil(turns / 4);
  return turns > 0;
}

function requestMessages(chat) {
  const system = chat.system.trim() ? [{ role: "system", content: chat.system }] : [];
  const turns = chat.messages.slice(chat.dropped, -1).map(({ role, text, images, thought }) => {
    if (role === "assistant") return { role, content: text, reasoning_content: thought };
    const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
    return { role, content: parts.length ? [...parts, { type: "text", text }] : text };
  });
  return [...system, ...turns];
}
