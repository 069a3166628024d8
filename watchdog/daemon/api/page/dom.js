// Builds and updates elements. A string always becomes a text node, never markup, because much of it comes from users.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Returns an HTML element. Attributes that are false or null are left out, and so are falsy children other than 0.
export const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const keyOf = (node) => node.dataset?.key;

// Makes the parent's children match `children`. Only what differs changes, so focus, selections and typed text survive.
// An element with a `data-key` stays the same element wherever it moves. The others are matched in their order.
export function update(parent, children) {
  const old = [...parent.childNodes];
  const byKey = new Map(old.map((node) => [keyOf(node), node]));
  const withoutKey = old.filter((node) => keyOf(node) === undefined);
  const nodes = children.map((fresh) => {
    const match = keyOf(fresh) === undefined ? withoutKey.shift() : byKey.get(keyOf(fresh));
    byKey.delete(keyOf(fresh));
    return match?.nodeName === fresh.nodeName ? patch(match, fresh) : fresh;
  });
  const kept = new Set(nodes);
  for (const node of old) if (!kept.has(node)) node.remove();
  // An element that is moved loses the focus, so leave the one that has it, and move the others around it.
  let next = null;
  for (const node of nodes.reverse()) {
    const isInPlace = node.parentNode === parent && node.nextSibling === next;
    if (!isInPlace && !node.contains(document.activeElement)) parent.insertBefore(node, next);
    next = node;
  }
}

// Makes `old` the same as `fresh`, which is of the same kind, and returns `old`.
function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  if (old.nodeName === "CANVAS") return old; // grid.js sets the canvas's size and paints it.
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  update(old, [...fresh.childNodes]);
  return old;
}
