// Builds elements. A string is only ever added as a text node, so it never becomes markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, fields = {}, ...children) {
  const made = Object.assign(document.createElement(tag), fields);
  made.append(...children.filter(Boolean));
  return made;
}

export function quietButton(label, onclick, fields = {}) {
  return element("button", { type: "button", className: "quiet", onclick, ...fields }, label);
}

/** Returns a button that copies what `read` then returns. */
export function copyButton(read) {
  const button = quietButton("Copy", async () => {
    button.textContent = (await copy(read())) ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // Over plain HTTP on a network, a page has only the older way.
  const field = document.body.appendChild(element("textarea", { value: text }));
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  return isCopied;
}
