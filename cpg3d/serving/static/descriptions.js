// The text and the cards that describe a record's shapes.

import { createElement, createImage } from "./dom.js";

function formatDimensions(shape) {
  return shape.size ? shape.size.map((length) => Number(length.toPrecision(3))).join(" × ") : "";
}

// `matchedShape` is the entry of `record.nearest` that is the result, if there is one.
export function formatSummary(record, matchedShape, isUserChoice, wasMatchSought) {
  if (matchedShape) {
    const origin = matchedShape.source ? `, from ${matchedShape.source} (${formatDimensions(matchedShape)})` : "";
    return `${isUserChoice ? "Your choice" : "Match"}: ${matchedShape.id}${origin}`;
  }
  const origin = record.fitted
    ? `This is ${record.fitted.id} from the catalogue, stretched to fit your photo.`
    : "This is the model's own shape.";
  return wasMatchSought ? `No match. ${origin}` : origin;
}

export function createShapeCard(shape, base64Png, isSelected, isScoreProbability) {
  const details = [shape.class, formatDimensions(shape)].filter(Boolean).join(", ");
  const score = isScoreProbability ? `${Math.round(100 * shape.score)}%` : shape.score.toFixed(2);
  return createElement(
    "button",
    { ariaPressed: String(isSelected) },
    createImage(base64Png, ""),
    createElement("b", {}, shape.id),
    createElement("span", { className: "muted" }, details),
    createElement("meter", { value: shape.score, ariaHidden: "true" }),
    createElement("span", {}, isSelected ? `${score}: shown` : score),
  );
}
