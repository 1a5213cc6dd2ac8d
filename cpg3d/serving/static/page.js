// The page's state: the photos of one object, the options, and the latest result.

import { ConnectionError, fetchExampleFile, fetchHealth, fetchPreview, postPhotos } from "./api.js";
import { createShapeCard, formatSummary } from "./descriptions.js";
import { createElement, createImage, getElement, readNumbers, setNotice } from "./dom.js";
import { Photo } from "./photo.js";
import { canDrawMesh, clearMesh, loadMesh } from "./viewer.js";

const EXPORT_FORMATS = ["glb", "obj", "stl", "ply", "binvox", "npy"];
const DOWNLOAD_URL_LIFETIME_MS = 60000;
const BYTES_PER_MEGABYTE = 1e6;

let photos = [];
// The rank, from 1, of the nearest shape that the user chose, or null.
let candidate = null;
// It is aborted when its result becomes stale. The server then drops the request, if that is still queued.
let resultController = new AbortController();

function showError(error) {
  setNotice("error", error.message);
  getElement("retry").hidden = !(error instanceof ConnectionError && photos.length);
  revealOutput();
}

const model = await fetchHealth().catch((error) => {
  showError(error);
  throw error;
});

// Results.

// On a narrow screen, the output is below the photos.
function revealOutput() {
  const { top } = getElement("output").getBoundingClientRect();
  const { bottom } = getElement("stage").getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) getElement("output").scrollIntoView();
}

function setStatus(text, isCentred = true) {
  Object.assign(getElement("status"), { textContent: text, className: isCentred ? "centred" : "" });
}

// Returns the query parameters that select the shape. An empty control leaves the server's default.
function getResultOptions() {
  const options = {};
  const shape = getElement("options").elements.shape.value;
  // A match would hide the shape that the user asked for.
  if (shape) Object.assign(options, { shape, match: false });
  if (candidate) options.candidate = candidate;
  const search = getElement("search");
  if (search.elements.candidates.value) options.candidates = search.elements.candidates.value;
  const { match_threshold: percent } = readNumbers(search);
  if (percent !== undefined) options.match_threshold = percent / 100;
  return options;
}

// The requests are sequential, since the server limits the number of concurrent ones.
async function loadPreviews(signal) {
  let firstError = null;
  for (const photo of photos.filter((photo) => !photo.size)) {
    try {
      photo.showPreview(await fetchPreview(photo.file, signal));
    } catch (error) {
      signal.throwIfAborted();
      photo.showMissingPreview();
      firstError ??= error;
    }
  }
  if (firstError) throw firstError;
}

async function updateResult() {
  resultController.abort();
  resultController = new AbortController();
  const { signal } = resultController;
  for (const id of ["error", "retry", "summary", "warnings", "files", "download-error"]) getElement(id).hidden = true;
  clearMesh();
  setStatus(photos.length ? "Working…" : "The shape will appear here.");
  if (!photos.length) return;
  revealOutput();
  try {
    await loadPreviews(signal);
    const response = await postPhotos(photos, { ...getResultOptions(), pictures: true }, signal);
    const record = await response.json();
    if (!signal.aborted) showResult(record);
  } catch (error) {
    if (signal.aborted) return;
    setStatus("No shape.");
    showError(error);
  }
}

// Discards whatever describes the previous result's object. Another photo of that object leaves the options valid.
function updateObject({ keepOptions = false } = {}) {
  if (candidate) getElement("options").reset();
  candidate = null;
  // The form is hidden until there is a result, so an invalid value in it could not be corrected.
  if (!getElement("search").checkValidity()) getElement("search").reset();
  if (!keepOptions) {
    getElement("options").reset();
    getElement("files").reset();
  }
  for (const id of ["options", "catalogue", "outlines"]) getElement(id).hidden = true;
  updateResult();
}

// Selecting the chosen candidate again undoes the choice.
function selectCandidate(rank) {
  candidate = rank === candidate ? null : rank;
  for (const radio of getElement("options").elements.shape) radio.checked = !candidate && radio.defaultChecked;
  // A size that was entered for another shape would override this one's real size.
  getElement("files").reset();
  updateResult();
}

function showCandidates({ nearest, match, pictures }) {
  const list = getElement("nearest");
  const focusedIndex = [...list.children].indexOf(document.activeElement);
  const cards = nearest.map((shape, index) => {
    const isSelected = Boolean(match) && index + 1 === (candidate ?? 1);
    const card = createShapeCard(shape, pictures.nearest[index], isSelected, model.matches);
    card.onclick = () => selectCandidate(index + 1);
    return card;
  });
  list.replaceChildren(...cards);
  cards[focusedIndex]?.focus({ preventScroll: true });
  getElement("catalogue").hidden = !nearest.length;
}

function showResult(record) {
  const { pictures, doubts } = record;
  loadMesh(pictures, record.camera);
  if (canDrawMesh) setStatus("Drag to turn, or use the arrow keys.", false);
  else setStatus("This browser cannot draw it, but the downloads work.");
  const matchedShape = record.match && record.nearest[(candidate ?? 1) - 1];
  const wasMatchSought = model.matches && !getElement("options").elements.shape.value;
  setNotice("summary", formatSummary(record, matchedShape, Boolean(candidate), wasMatchSought));
  getElement("summary").classList.toggle("match", Boolean(record.match));
  setNotice("warnings", doubts.length ? `Warning: ${doubts.join("; and ")}.` : "");

  const views = record.photos.map((name, index) => createImage(pictures.views[index], `The object found in ${name}`));
  getElement("views").replaceChildren(...views);
  showCandidates(record);
  const { size, height } = getElement("files").elements;
  for (const input of [size, height]) input.placeholder = matchedShape?.size ? "real size" : "";

  getElement("files").hidden = false;
  getElement("outlines").hidden = false;
  getElement("options").hidden = !model.bank;
}

// Downloads.

async function downloadFile(format) {
  const { signal } = resultController;
  const fileName = `${photos[0].file.name.replace(/\.[^.]*$/, "")}.${format}`;
  setNotice("download-error", "");
  try {
    const response = await postPhotos(photos, { ...getResultOptions(), ...readNumbers(getElement("files")), format });
    const url = URL.createObjectURL(await response.blob());
    createElement("a", { href: url, download: fileName }).click();
    setTimeout(() => URL.revokeObjectURL(url), DOWNLOAD_URL_LIFETIME_MS);
  } catch (error) {
    if (signal.aborted) return;
    setNotice("download-error", error.message);
    getElement("download-error").scrollIntoView({ block: "nearest" });
  }
}

// Photos.

function isBoxMode() {
  return !getElement("hint").hidden;
}

function setBoxMode(isEnabled) {
  getElement("input").classList.toggle("box-mode", isEnabled);
  getElement("hint").hidden = !isEnabled;
}

function removePhoto(photo) {
  getElement("choose").focus({ preventScroll: true });
  setPhotos(photos.filter((other) => other !== photo));
}

function setPhotos(nextPhotos) {
  const keepOptions = photos.length > 0 && photos.every((photo) => nextPhotos.includes(photo));
  photos = nextPhotos;
  getElement("photos").replaceChildren(...photos.map((photo) => photo.card));
  const hasPhotos = photos.length > 0;
  document.body.classList.toggle("has-photos", hasPhotos);
  for (const id of ["drop", "example"]) getElement(id).hidden = hasPhotos;
  for (const id of ["add", "draw-box", "drop-hint"]) getElement(id).hidden = !hasPhotos;
  getElement("choose").textContent = hasPhotos ? "New object" : "Choose a photo";
  setBoxMode(false);
  updateObject({ keepOptions });
}

// Throws an Error if one request cannot hold all of `files`.
function checkLimits(files) {
  const { photos: maxCount, upload_bytes: maxBytes } = model.limits;
  if (files.length > maxCount) {
    throw Error(`An object takes at most ${maxCount} photos, and these would make ${files.length}. Choose fewer.`);
  }
  const byteCount = files.reduce((sum, file) => sum + file.size, 0);
  if (byteCount > maxBytes) {
    const [total, limit] = [byteCount, maxBytes].map((count) => Math.ceil(count / BYTES_PER_MEGABYTE));
    throw Error(`The photos would total ${total} MB, and the limit is ${limit} MB. Choose fewer or smaller ones.`);
  }
}

// The files are either more photos of the current object, or photos of a new one.
function loadFiles(files, isSameObject) {
  if (!files.length) return;
  const callbacks = { onBoxChange: updateObject, onRemove: removePhoto, setBoxMode, isBoxMode };
  const nextPhotos = [...(isSameObject ? photos : []), ...[...files].map((file) => new Photo(file, callbacks))];
  try {
    checkLimits(nextPhotos.map((photo) => photo.file));
  } catch (error) {
    showError(error);
    return;
  }
  setPhotos(nextPhotos);
}

function connectFileInput(buttonId, inputId, isSameObject) {
  const input = getElement(inputId);
  getElement(buttonId).onclick = () => input.click();
  input.onchange = () => {
    loadFiles(input.files, isSameObject);
    // Choosing the same file again must also fire a change event.
    input.value = "";
  };
}

connectFileInput("choose", "new-files", false);
connectFileInput("add", "additional-files", true);
getElement("drop").onclick = getElement("choose").onclick;
getElement("example").onclick = () => {
  getElement("choose").focus();
  fetchExampleFile().then((file) => loadFiles([file], false), showError);
};
getElement("draw-box").onclick = () => {
  setBoxMode(!isBoxMode());
  if (isBoxMode()) photos.findLast((photo) => photo.size)?.startBoxEdit();
};
getElement("retry").onclick = updateResult;
for (const id of ["options", "search"]) {
  getElement(id).onchange = () => {
    if (candidate && id === "search") getElement("options").reset();
    candidate = null;
    updateResult();
  };
}
// Each of the two lengths sets the scale, so a request has at most one.
for (const [name, otherName] of [["size", "height"], ["height", "size"]]) {
  const inputs = getElement("files").elements;
  inputs[name].oninput = () => {
    inputs[otherName].value = "";
  };
}
document.onsubmit = (event) => event.preventDefault();
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  loadFiles(event.dataTransfer.files, event.target !== getElement("choose"));
};
document.onpaste = (event) => loadFiles(event.clipboardData.files, true);

for (const format of EXPORT_FORMATS) {
  const className = format === "glb" ? "primary" : "";
  const button = createElement("button", { type: "button", className }, format.toUpperCase());
  button.onclick = () => downloadFile(format);
  getElement("formats").append(button);
}
getElement("about").textContent = `This model knows ${model.classes.join(", ")}. Its catalogue has ${model.bank} shapes.`;
getElement("score-legend").textContent = model.matches
  ? "How likely each is to be the object in your photo. Choose one to get it unchanged."
  : "The similarity of each, from 0 to 1. This model cannot report a match, but you can choose one.";
getElement("candidates-option").hidden = !model.added;
getElement("threshold-option").hidden = !model.matches;
updateResult();
document.body.dataset.ready = "yes";
