// What the page keeps in the browser: chats and unsent pictures in IndexedDB, and the rest in Web
// Storage, whose writes are synchronous.

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("paceline", 1);
  opening.onupgradeneeded = () => {
    opening.result.createObjectStore("chats");
    opening.result.createObjectStore("draft");
  };
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = () => reject(opening.error);
});

async function transact(name, mode, act) {
  const transaction = (await database).transaction(name, mode);
  const request = act(transaction.objectStore(name));
  transaction.commit(); // without waiting for the page, which may be closing
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

export const readAll = (name) => transact(name, "readonly", (store) => store.getAll());
export const read = (name, key) => transact(name, "readonly", (store) => store.get(key));
export const write = (name, key, value) => transact(name, "readwrite", (store) => store.put(value, key));
export const remove = (name, key) => transact(name, "readwrite", (store) => store.delete(key));

// Each tab keeps its own values through a reload, and a new tab starts from the latest. A secret is
// kept only for as long as its tab.
export function remember(name, value, { isSecret = false } = {}) {
  sessionStorage.setItem(`paceline.${name}`, value);
  if (!isSecret) localStorage.setItem(`paceline.${name}`, value);
}

export function recall(name) {
  try {
    return sessionStorage.getItem(`paceline.${name}`) ?? localStorage.getItem(`paceline.${name}`);
  } catch {
    return null; // The browser blocks storage, which the first write reports.
  }
}
