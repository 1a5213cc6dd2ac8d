// One uploaded photo: its preview, and the box that selects its object by pointer or by keyboard.

import { ARROW_DIRECTIONS, clamp, createElement, hasShortcutModifier } from "./dom.js";

// Boxes are [left, top, right, bottom], as fractions of the photo's width and height.
const DEFAULT_BOX = [0.2, 0.2, 0.8, 0.8];
const MIN_BOX_FRACTION = 0.02;
const FRACTION_PER_KEY_PRESS = 0.025;

function moveBox([left, top, right, bottom], deltaX, deltaY) {
  const x = clamp(deltaX, -left, 1 - right);
  const y = clamp(deltaY, -top, 1 - bottom);
  return [left + x, top + y, right + x, bottom + y];
}

// Moves the right and the bottom edge.
function resizeBox([left, top, right, bottom], deltaX, deltaY) {
  return [left, top, clamp(right + deltaX, left + MIN_BOX_FRACTION, 1), clamp(bottom + deltaY, top + MIN_BOX_FRACTION, 1)];
}

export class Photo {
  // The upright [width, height] in pixels. It is null until the preview has loaded.
  size = null;
  #box = null;
  // The box that is displayed. It differs from #box during an edit.
  #draftBox = null;

  #callbacks;
  #overlay = createElement("div", { className: "box", hidden: true });
  #frame = createElement("div", { className: "frame", tabIndex: 0, role: "application" });
  #slot = createElement("div", { className: "slot muted" }, "Loading…");
  #clearButton;

  // `callbacks` has `onBoxChange()`, `onRemove(photo)`, `setBoxMode(isEnabled)` and `isBoxMode()`.
  constructor(file, callbacks) {
    this.file = file;
    this.#callbacks = callbacks;
    this.#frame.ariaLabel = `Box around the object in ${file.name}`;
    this.#frame.setAttribute("aria-describedby", "hint");
    this.#frame.onpointerdown = (event) => this.#startDrag(event);
    this.#frame.onkeydown = (event) => this.#handleKey(event);
    this.#frame.onblur = () => this.#showBox(this.#box);

    this.#clearButton = createElement("button", { hidden: true, ariaLabel: `Clear box of ${file.name}` }, "Clear box");
    this.#clearButton.onclick = () => {
      this.#frame.focus({ preventScroll: true });
      this.#commitBox(null);
    };
    const removeButton = createElement("button", { ariaLabel: `Remove ${file.name}` }, "Remove");
    removeButton.onclick = () => callbacks.onRemove(this);
    const fileName = createElement("span", {}, file.name);
    const caption = createElement("div", { className: "caption muted" }, fileName, this.#clearButton, removeButton);
    this.card = createElement("div", { className: "photo" }, this.#slot, caption);
  }

  // Returns null, or the box in pixels of the upright photo.
  getPixelBox() {
    return this.#box && this.#box.map((fraction, index) => Math.round(fraction * this.size[index % 2]));
  }

  // `preview` is the response of POST /preview.
  showPreview(preview) {
    this.size = preview.size;
    const src = `data:image/jpeg;base64,${preview.jpeg}`;
    this.#frame.replaceChildren(createElement("img", { src, alt: this.file.name, draggable: false }), this.#overlay);
    this.#slot.replaceChildren(this.#frame);
  }

  showMissingPreview() {
    this.#slot.replaceChildren("No preview");
  }

  startBoxEdit() {
    this.#frame.focus();
    this.#showBox(this.#box ?? DEFAULT_BOX);
  }

  #showBox(box) {
    this.#draftBox = box;
    this.#overlay.hidden = !box;
    if (!box) return;
    const [left, top, right, bottom] = box;
    this.#overlay.style.inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${100 * fraction}%`).join(" ");
  }

  #commitBox(box) {
    this.#box = box;
    this.#showBox(box);
    this.#clearButton.hidden = !box;
    this.#callbacks.setBoxMode(false);
    this.#callbacks.onBoxChange();
  }

  // Returns [x, y] as fractions of the photo's width and height.
  #getPointerPosition(event) {
    const { left, top, width, height } = this.#frame.getBoundingClientRect();
    return [clamp((event.clientX - left) / width, 0, 1), clamp((event.clientY - top) / height, 0, 1)];
  }

  #startDrag(startEvent) {
    // Outside box mode, a touch scrolls the page.
    if (startEvent.pointerType === "touch" && !this.#callbacks.isBoxMode()) return;
    const [startX, startY] = this.#getPointerPosition(startEvent);
    let draggedBox = null;
    this.#frame.setPointerCapture(startEvent.pointerId);
    this.#frame.onpointermove = (event) => {
      const [x, y] = this.#getPointerPosition(event);
      if (Math.min(Math.abs(x - startX), Math.abs(y - startY)) <= MIN_BOX_FRACTION) return;
      draggedBox = [Math.min(startX, x), Math.min(startY, y), Math.max(startX, x), Math.max(startY, y)];
      this.#showBox(draggedBox);
    };
    this.#frame.onlostpointercapture = () => {
      this.#frame.onpointermove = null;
      if (draggedBox) this.#commitBox(draggedBox);
    };
  }

  #handleKey(event) {
    if (hasShortcutModifier(event)) return;
    const direction = ARROW_DIRECTIONS[event.key];
    if (direction) {
      const [deltaX, deltaY] = direction.map((sign) => sign * FRACTION_PER_KEY_PRESS);
      const transformBox = event.shiftKey ? resizeBox : moveBox;
      this.#showBox(transformBox(this.#draftBox ?? DEFAULT_BOX, deltaX, deltaY));
      this.#callbacks.setBoxMode(true);
    } else if (event.key === "Enter" && this.#draftBox) {
      this.#commitBox(this.#draftBox);
    } else if (event.key === "Enter") {
      this.startBoxEdit();
      this.#callbacks.setBoxMode(true);
    } else if (event.key === "Escape") {
      this.#showBox(this.#box);
      this.#callbacks.setBoxMode(false);
    } else {
      return;
    }
    event.preventDefault();
  }
}
