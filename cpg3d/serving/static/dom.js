// Elements and key events.

// The [x, y] direction of each arrow key, with y pointing down.
export const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export const getElement = (id) => document.getElementById(id);
export const clamp = (value, min, max) => Math.max(min, Math.min(max, value));
export const hasShortcutModifier = (event) => event.ctrlKey || event.metaKey || event.altKey;

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createImage(base64Png, alt) {
  return createElement("img", { src: `data:image/png;base64,${base64Png}`, alt });
}

// An empty text hides the notice.
export function setNotice(id, text) {
  Object.assign(getElement(id), { textContent: text, hidden: !text });
}

// Returns the values of the number inputs in `form` that are not empty, by name. Throws an Error for an invalid one.
export function readNumbers(form) {
  const values = {};
  for (const input of form.querySelectorAll("input[type=number]")) {
    if (!input.validity.valid) {
      input.focus();
      const [min, max] = [input.min, input.max].map((limit) => Number(limit).toLocaleString("en"));
      const kind = input.step === "1" ? "a whole number" : "a number";
      throw Error(`${input.dataset.label} must be ${kind} from ${min} to ${max}, or empty.`);
    }
    if (input.value) values[input.name] = input.valueAsNumber;
  }
  return values;
}
