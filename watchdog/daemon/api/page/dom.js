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

// Makes the parent's children match `children`. Only what differs changes, so focus, selections and typed text survive.
export function update(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((fresh, index) => (old[index] ? patch(old[index], fresh) : parent.append(fresh)));
  for (const extra of old.slice(children.length)) extra.remove();
}

function patch(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.nodeName === "CANVAS") return; // grid.js sets the canvas's size and paints it.
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  update(old, [...fresh.childNodes]);
}
