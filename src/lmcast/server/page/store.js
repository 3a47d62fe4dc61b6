// Keeps the chats in the browser. They are in IndexedDB, because images soon fill `localStorage`.

const CHATS = "chats";

const opening = indexedDB.open("lmcast", 1);
opening.onupgradeneeded = () => opening.result.createObjectStore(CHATS, { keyPath: "id" });
const database = new Promise((resolve, reject) => {
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function inStore(mode, act) {
  const transaction = (await database).transaction(CHATS, mode);
  const request = act(transaction.objectStore(CHATS));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const loadChats = () => inStore("readonly", (store) => store.getAll());

/**
 * Stores a chat, or deletes it if it `isEmpty`. Another tab may have changed it since this one read
 * it. That version then stays, and `fork` must give this one a new id.
 */
export const saveChat = (chat, isEmpty, fork) => inStore("readwrite", (store) => {
  const reading = store.get(chat.id);
  reading.onsuccess = () => {
    const isStale = reading.result && reading.result.revision !== chat.revision;
    if (isEmpty) return isStale || store.delete(chat.id);
    if (isStale) fork();
    chat.revision = Math.random();
    store.put(chat);
  };
  return reading;
});
export const deleteChat = (chat) => inStore("readwrite", (store) => store.delete(chat.id));
