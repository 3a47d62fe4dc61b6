// Turns Markdown into elements. HTML in it stays text, and an image becomes a link to it.

import { copyButton, element } from "./dom.js";
import MarkdownIt from "./markdown-it.js";

const parser = new MarkdownIt({ html: false, linkify: false });
const SAFE_LINK = /^(https?|mailto):/i;

/** Shows a text in `parent`. Blocks that have not changed stay, with any selection in them. */
export function showMarkdown(parent, text) {
  const blocks = [...build(element("div"), parser.parse(text, {})).childNodes];
  const shown = [...parent.childNodes];
  let same = 0;
  while (same < blocks.length && shown[same]?.isEqualNode(blocks[same])) same++;
  for (const block of shown.slice(same)) block.remove();
  parent.append(...blocks.slice(same));
}

function build(root, tokens) {
  const open = [root];
  for (const token of tokens) {
    if (token.hidden) continue; // a paragraph in a tight list
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else if (token.type === "inline") build(open.at(-1), token.children);
    else open.at(-1).append(leaf(token));
  }
  return root;
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const made = element(token.tag);
  if (token.attrGet("start")) made.start = token.attrGet("start");
  if (token.attrGet("style")) made.style.textAlign = token.attrGet("style").split(":")[1];
  return made;
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token.content, token.info.trim());
    case "code_inline":
      return element("code", {}, token.content);
    case "image":
      return link(token.attrGet("src"), token.content || "image");
    case "softbreak":
    case "hardbreak":
    case "hr":
      return element(token.tag);
    default:
      return token.content;
  }
}

function link(href, text) {
  if (!SAFE_LINK.test(href)) return element("span", {}, text);
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, text);
}

function codeBlock(code, language) {
  const caption = element("figcaption", {}, element("span", {}, language), copyButton(() => code));
  return element("figure", {}, caption, element("pre", {}, element("code", {}, code)));
}
