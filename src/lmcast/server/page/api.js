// Talks to the server, and puts each way in which that can fail into plain words.

const KEY = "lmcast-key"; // kept for as long as the tab is open

export class Failure extends Error {
  constructor(message, code = null) {
    super(message);
    this.code = code;
  }
}

export const hasKey = () => Boolean(sessionStorage.getItem(KEY));
export const setKey = (key) => sessionStorage.setItem(KEY, key);

export async function listModels() {
  const response = await request("v1/models");
  const listed = await response.json().catch(() => null);
  if (!listed?.data?.length) throw fromProxy(response);
  const chatting = listed.data.filter(({ task }) => task === "generate");
  if (!chatting.length) throw new Error("This server has no model that can chat.");
  return { ...listed, data: chatting };
}

/** Yields the chunks of a chat completion. It throws if the stream does not end as it should. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  if (!response.headers.get("Content-Type")?.includes("event-stream")) throw fromProxy(response);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const lost = new Failure("The connection to the server was lost. It may have stopped.", "lost");
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch((error) => {
      throw signal.aborted ? error : lost;
    });
    if (done) throw lost;
    const lines = (rest + value).split(/\r?\n/);
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw fromServer(chunk.error);
      yield chunk;
    }
  }
}

async function request(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header takes bytes, and the server compares the key's in UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(KEY) ?? ""));
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    if (options.signal?.aborted) throw error;
    throw new Failure("The server does not answer. It may have stopped, or the network may be down.");
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  throw typeof error?.message === "string" ? fromServer(error) : fromProxy(response);
}

function fromServer({ message, code }) {
  return new Failure(`${message.charAt(0).toUpperCase()}${message.slice(1)}.`, code);
}

function fromProxy({ status }) {
  const hint = status === 413 ? "It takes no request this large." : "The server may have stopped.";
  return new Failure(`A proxy answered in place of the server, with the status ${status}. ${hint}`);
}
