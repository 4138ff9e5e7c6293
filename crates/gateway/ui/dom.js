// Building the page. Strings only ever become text nodes, so nothing that a user wrote can become markup.

/** @typedef {Node | string} Child */
/** @typedef {{ name: string, share: number, tone: string }} Part */

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @param {string} name a tag, and any classes after dots
 * @param {Child[]} children
 */
export function element(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag || "div");
  made.classList.add(...classes);
  made.append(...children);
  return made;
}

/**
 * @param {string} id
 * @param {Child[]} children
 * @param {string} otherwise what to say if there are none
 */
export function fill(id, children, otherwise) {
  byId(id).replaceChildren(...(children.length > 0 ? children : [element("p.empty", ...prose(otherwise))]));
}

/**
 * A name that may be cut short, and is whole in its tooltip.
 * @param {string} text
 */
export const name = (text) => Object.assign(element(".name", text), { title: text });

/**
 * The gateway's messages set names off with backticks.
 * @param {string} message
 */
export const prose = (message) => message.split("`").map((part, index) => (index % 2 === 1 ? element("code", part) : part));

/**
 * @param {HTMLElement} target
 * @param {string} tone one of the style sheet's colours
 */
function toned(target, tone) {
  target.style.setProperty("--tone", `var(--${tone})`);
  return target;
}

/**
 * @param {string} text
 * @param {string} tone
 */
export const chip = (text, tone) => toned(element("span.chip", text), tone);

/** @param {Part[]} parts */
export function bar(...parts) {
  const piece = (/** @type {Part} */ part) => {
    const span = Object.assign(toned(element("span"), part.tone), { title: part.name });
    span.style.width = `${Math.min(1, part.share || 0) * 100}%`;
    return span;
  };
  return element(".bar", ...parts.map(piece));
}

/** @param {Part[]} parts */
export const legend = (...parts) => element(".legend", ...parts.map((part) => element("span", toned(element("i"), part.tone), part.name)));

/**
 * Buttons of which one is pressed.
 * @param {string} id
 * @param {Record<string, string>} labels by value
 * @param {string} first
 * @param {() => void} onChange
 * @returns {() => string} the value now
 */
export function tabs(id, labels, first, onChange) {
  let chosen = first;
  const mark = () => buttons.forEach((button) => button.setAttribute("aria-pressed", String(button.dataset.value === chosen)));
  const buttons = Object.entries(labels).map(([value, label]) => {
    const button = element("button", label);
    button.dataset.value = value;
    button.addEventListener("click", () => {
      chosen = value;
      mark();
      onChange();
    });
    return button;
  });
  mark();
  byId(id).replaceChildren(...buttons);
  return () => chosen;
}
