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
  transaction.commit();
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const loadChats = () => inStore("readonly", (store) => store.getAll());
export const saveChat = (chat) => inStore("readwrite", (store) => store.put(chat));
export const deleteChat = (chat) => inStore("readwrite", (store) => store.delete(chat.id));
