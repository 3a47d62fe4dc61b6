// The page's state, and what each of the user's actions does to it.

import * as api from "./api.js";
import { fetchAnswer, newChat, titleOf } from "./chat.js";
import { byId } from "./dom.js";
import { readImage } from "./images.js";
import * as store from "./store.js";
import * as views from "./views.js";

// The settings for a model that has none of its own, which are those of `lmcast run`.
const USUAL_SAMPLING = { temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05, repeat_penalty: 1 };
const SAMPLING_FIELDS = [...byId("settings").querySelectorAll("input")];
const OPEN_CHAT = "lmcast-chat";
const DRAW_MS = 80, SAVE_MS = 1000;

let chats = [], chat = newChat();
let server = null; // the list of models, once the server has given it
let running = null; // the answer that is being fetched: its chat, its message, its view and its stop
let attaching = Promise.resolve();

const currentModel = () => server?.data.find(({ id }) => id === chat.model);
const sampling = () => ({ ...USUAL_SAMPLING, ...currentModel()?.sampling, ...chat.sampling });

// Showing

function say(...errors) {
  byId("error").textContent = errors.join("\n");
}

function showChats() {
  const listed = chats.filter(titleOf).sort((a, b) => b.changed - a.changed);
  const actions = (each) => ({ isCurrent: each === chat, open: () => open(each), remove: () => remove(each) });
  byId("chats").replaceChildren(...listed.map((each) => views.chatListView(each, actions(each))));
}

function showSettings() {
  if (server && !currentModel()) chat.model = server.data[0].id;
  byId("model").value = chat.model;
  byId("attach").hidden = !currentModel()?.images;
  byId("settings").elements.system.value = chat.system;
  for (const field of SAMPLING_FIELDS) field.value = sampling()[field.name] ?? "";
}

function showDraft() {
  const { draft } = chat;
  const remove = (image) => () => {
    draft.images = draft.images.filter((other) => other !== image);
    showDraft();
    save();
  };
  if (byId("text").value !== draft.text) byId("text").value = draft.text;
  byId("attachments").replaceChildren(...draft.images.map((i) => views.attachmentView(i, remove(i))));
}

function showMessages() {
  const shown = chat.messages.map(messageView);
  if (chat.dropped) shown.splice(chat.dropped, 0, views.droppedView());
  // A thought that the user has unfolded stays so when its answer ends.
  const unfolded = byId("log").querySelector("article:last-child details[open]");
  if (unfolded) shown.at(-1)?.querySelector("details")?.setAttribute("open", "");
  byId("log").replaceChildren(...shown);
  byId("send").disabled = Boolean(running);
  byId("stop").hidden = !running;
}

function messageView(message, index) {
  const isBusy = Boolean(running);
  if (message.role === "assistant") {
    const isRunning = running?.answer === message;
    const regenerate = () => ask(index - 1, chat.messages[index - 1]);
    const view = views.answerView(message, { isBusy, isRunning, regenerate });
    return isRunning ? (running.view = view) : view;
  }
  const typed = (text) => {
    message.edited = text;
    save();
  };
  const setEditor = (text) => () => {
    typed(text);
    showMessages();
    byId("log").querySelector("textarea")?.focus();
  };
  if (message.edited === undefined) return views.questionView(message, { isBusy, edit: setEditor(message.text) });
  const resend = () => ask(index, { role: "user", text: message.edited, images: message.images });
  return views.editorView(message, { isBusy, typed, cancel: setEditor(undefined), save: resend });
}

/** Makes a change to the log, and keeps its end in view if it was. */
function following(change) {
  const log = byId("log"), isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function showAll() {
  for (const show of [showChats, showSettings, showDraft, showMessages]) show();
  byId("log").scrollTop = byId("log").scrollHeight;
}

// Chats

const isEmpty = (each) => !titleOf(each) && !each.messages.length;

function remember() {
  for (const storage of [localStorage, sessionStorage]) storage.setItem(OPEN_CHAT, chat.id);
}

function save(changed = chat) {
  if (!chats.includes(changed)) return; // it has been deleted
  const fork = () => {
    Object.assign(changed, { id: newChat().id, isCopy: true });
    if (changed === chat) remember();
    showChats();
  };
  store.saveChat(changed, isEmpty(changed) && changed !== chat, fork).catch((error) => {
    say(`This chat cannot be saved in the browser (${error?.name}), so a reload would lose it.`);
  });
}

function open(chosen) {
  const left = chat;
  chat = chosen;
  if (!chats.includes(chat)) chats.push(chat);
  remember();
  if (isEmpty(left)) save(left); // which deletes it
  say();
  byId("menu").ariaExpanded = "false";
  byId("log").replaceChildren();
  showAll();
}

function remove(chosen) {
  if (!confirm(`Delete the chat "${titleOf(chosen)}"?`)) return;
  if (running?.chat === chosen) running.stop.abort();
  chats = chats.filter((other) => other !== chosen);
  store.deleteChat(chosen);
  chosen === chat ? open(newChat(chat)) : showChats();
}

// Answers

/**
 * Puts a question at an index, in place of all that was there and after, and fetches its answer.
 * If no word of that comes, the chat is put back as it was. Returns whether any came.
 */
async function ask(index, question) {
  if (running) return false;
  const asked = chat, before = { messages: chat.messages, dropped: chat.dropped };
  const answer = { role: "assistant", text: "", thought: "", speed: "", ending: "broken" };
  // Later questions are the user's own words, so they are kept as a chat of their own.
  const isRewrite = chat.messages.length > index + 2;
  const copy = isRewrite && { ...newChat(chat), ...before, isCopy: true };
  if (copy) {
    copy.messages = copy.messages.map(({ edited, ...message }) => message);
    chats.push(copy);
    save(copy);
  }
  asked.messages = [...asked.messages.slice(0, index), question, answer];
  asked.dropped = asked.dropped > index ? 0 : asked.dropped;
  asked.changed = Date.now();
  running = { chat: asked, answer, stop: new AbortController() };
  say();
  showAll();
  save();

  const failure = await follow(asked, answer).then(() => null, (error) => error);
  const isStopped = running.stop.signal.aborted;
  const hasCome = !failure || Boolean(answer.text || answer.thought);
  running = null;
  if (failure) answer.ending = isStopped ? "stopped" : "broken";
  if (!hasCome) Object.assign(asked, before);
  if (!hasCome && copy) {
    chats = chats.filter((other) => other !== copy);
    store.deleteChat(copy);
  }
  if (failure && !isStopped) report(failure, question.images);
  following(showMessages);
  showChats();
  save(asked);
  return hasCome;
}

/** Fetches an answer, and meanwhile draws and saves it now and then. */
async function follow(asked, answer) {
  const start = performance.now(), { signal } = running.stop;
  let { dropped } = asked, isChanged = false;
  const draw = () => {
    const isWaiting = !answer.text && !answer.thought;
    if (asked !== chat || !(isChanged || isWaiting)) return;
    if (dropped !== asked.dropped) following(showMessages);
    following(() => running.view.update((performance.now() - start) / 1000));
    [dropped, isChanged] = [asked.dropped, false];
  };
  const timers = [setInterval(draw, DRAW_MS), setInterval(() => save(asked), SAVE_MS)];
  try {
    if (!server) await loadModels();
    const context = currentModel().max_model_len, changed = () => (isChanged = true);
    await fetchAnswer(asked, answer, { sampling: sampling(), context, signal, changed });
  } finally {
    timers.forEach(clearInterval);
  }
}

async function send() {
  await attaching;
  const asked = chat, { text, images } = chat.draft;
  if (running || !(text.trim() || images.length)) return;
  asked.draft = { text: "", images: [] };
  if (await ask(asked.messages.length, { role: "user", text, images })) return;
  const since = asked.draft; // the question goes back, before whatever has been typed since
  asked.draft = { text: [text, since.text].filter(Boolean).join("\n\n"), images: [...images, ...since.images] };
  showDraft();
  showChats();
  save(asked);
}

function attach(files) {
  const { draft } = chat, errors = [];
  attaching = attaching.then(async () => {
    for (const file of files) {
      try {
        if (!currentModel()?.images) throw new Error(`${file.name} was not attached: this model reads only text.`);
        draft.images.push(await readImage(file, draft.images, server.max_body));
      } catch (error) {
        errors.push(error.message);
      }
    }
    say(...errors);
    showDraft();
    save();
  });
}

// The server

function report(failure, images = []) {
  if (failure.code === "invalid_api_key") {
    byId("key-form").hidden = false;
    byId("key").select();
    return say(api.hasKey() ? "The server refused that API key." : "Enter the server's API key to begin.");
  }
  const isOfImages = images.length && /image/i.test(failure.message);
  say(failure.message, ...(isOfImages ? [`Attached: ${images.map(({ name }) => name).join(", ")}`] : []));
}

async function loadModels() {
  server = await api.listModels();
  byId("model").replaceChildren(...server.data.map(({ id }) => new Option(id)));
  byId("key-form").hidden = true;
  showSettings();
}

// Actions

function onSubmit(id, act) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    act();
  };
}

function toggle(button) {
  button.ariaExpanded = String(button.ariaExpanded !== "true");
  return button.ariaExpanded === "true";
}

onSubmit("composer", send);
onSubmit("settings", () => {});
onSubmit("key-form", () => {
  api.setKey(byId("key").value.trim());
  say();
  loadModels().then(() => byId("text").focus(), report);
});
byId("stop").onclick = () => running?.stop.abort();
byId("menu").onclick = (event) => toggle(event.target);
byId("toggle-settings").onclick = (event) => (byId("settings").hidden = !toggle(event.target));
byId("new-chat").onclick = () => {
  running?.stop.abort();
  open(newChat(chat));
  byId("text").focus();
};
byId("model").onchange = () => {
  Object.assign(chat, { model: byId("model").value, sampling: {}, dropped: 0 });
  showAll();
  save();
};
byId("settings").oninput = ({ target }) => {
  if (target.name === "system") chat.system = target.value;
  else if (target.value === "") delete chat.sampling[target.name];
  else chat.sampling[target.name] = target.valueAsNumber;
  save();
};
byId("reset").onclick = () => {
  chat.sampling = {};
  showSettings();
  save();
};
byId("text").oninput = () => {
  chat.draft.text = byId("text").value;
  save();
};
byId("text").onkeydown = (event) => {
  // On a phone, Enter is the only way to start a new line.
  const isTouch = matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch) return;
  event.preventDefault();
  send();
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = () => {
  attach([...byId("files").files]);
  byId("files").value = "";
};
document.onpaste = (event) => {
  // Text that is copied from a document often comes with a picture of itself.
  if (event.clipboardData.files.length && !event.clipboardData.types.includes("text/plain")) {
    attach([...event.clipboardData.files]);
  }
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.querySelector("main").classList.toggle("dropping", event.type === "dragover");
  if (event.type === "drop") attach([...event.dataTransfer.files]);
};

chats = await store.loadChats().catch(() => []);
const lastOpen = sessionStorage.getItem(OPEN_CHAT) ?? localStorage.getItem(OPEN_CHAT);
const typedEarly = byId("text").value, opened = chats.find(({ id }) => id === lastOpen) ?? chat;
opened.draft.text ||= typedEarly;
open(opened);
await loadModels().catch(report);
