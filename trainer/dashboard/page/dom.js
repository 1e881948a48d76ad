// Names, reasons and model text come from strangers. They enter the page only as text nodes.

const SVG_TAGS = new Set(["svg", "line", "rect", "text", "title"]);

function make(tag, attributes, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const byId = (id) => document.getElementById(id);
const quiet = (text) => make("p", { class: "quiet" }, text);
const tag = (text, style = text) => make("span", { class: `tag ${style}` }, text);
const rounded = (value, digits) => (value == null ? "–" : String(Number(value.toPrecision(digits))));
const brief = (value) => rounded(value, 3);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const nameOf = ({ name, key }) => [make("bdi", {}, name), " ", make("code", { class: "quiet" }, key.slice(0, 8))];

// What has not changed is left alone, so that a selection or a scroll position survives.
function fill(id, ...children) {
  const fresh = make("div", {}, ...children);
  const [element, wanted] = [byId(id), [...fresh.childNodes]];
  if (wanted.length !== element.childNodes.length) return element.replaceChildren(...wanted);
  wanted.forEach((node, place) => node.isEqualNode(element.childNodes[place]) || element.childNodes[place].replaceWith(node));
}

// A card with nothing to show is left out.
function showCard(id, hasContent) {
  byId(id).closest("section").hidden = !hasContent;
}

function bytes(count) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(Math.max(1, count)) / 3)));
  return `${brief(count / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
