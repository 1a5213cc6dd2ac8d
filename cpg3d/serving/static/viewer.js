// The WebGL viewer. Its mesh always has a longest extent of 1, regardless of the size of the download.

import { ARROW_DIRECTIONS, clamp, hasShortcutModifier } from "./dom.js";

const VERTEX_ATTRIBUTES = ["position", "normal", "colour"];
const FLOATS_PER_VERTEX = 3 * VERTEX_ATTRIBUTES.length;
const PIXELS_PER_RADIAN = 90;
const RADIANS_PER_KEY_PRESS = Math.PI / 12;
const ZOOM_FACTORS = { "+": 1.2, "=": 1.2, "-": 1 / 1.2 };
const MAX_PITCH = 1.5;
const MIN_ZOOM = 0.5;
const MAX_ZOOM = 3;

const toRadians = (degrees) => (degrees * Math.PI) / 180;
const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

// The uniform `view` is (yaw, pitch, x scale, y scale).
const VERTEX_SHADER = `
  attribute vec3 position, normal, colour;
  uniform vec4 view;
  varying vec3 viewNormal, baseColour;
  vec3 rotateToView(vec3 p) {
    p.xz = mat2(cos(view.x), -sin(view.x), sin(view.x), cos(view.x)) * p.xz;
    p.yz = mat2(cos(view.y), sin(view.y), -sin(view.y), cos(view.y)) * p.yz;
    return p;
  }
  void main() {
    vec3 p = rotateToView(position);
    gl_Position = vec4(p.xy * view.zw, -p.z / 2.0, 1.0 - p.z / 3.0);
    viewNormal = rotateToView(normal);
    baseColour = colour;
  }`;
const FRAGMENT_SHADER = `
  precision mediump float;
  varying vec3 viewNormal, baseColour;
  void main() {
    // The winding of source meshes is often inconsistent.
    vec3 facingNormal = gl_FrontFacing ? viewNormal : -viewNormal;
    float light = max(0.0, dot(normalize(facingNormal), vec3(-0.35, 0.65, 0.67)));
    gl_FragColor = vec4(baseColour * (0.55 + 0.5 * light) + 0.08 * light * light, 1.0);
  }`;

const canvas = document.querySelector("canvas");
const gl = canvas.getContext("webgl2", { preserveDrawingBuffer: true });
const program = gl && createProgram();
const view = { indexCount: 0, radius: 1, yaw: 0, pitch: 0, zoom: 1 };

export const canDrawMesh = Boolean(gl);

function createProgram() {
  const program = gl.createProgram();
  for (const [type, source] of [[gl.VERTEX_SHADER, VERTEX_SHADER], [gl.FRAGMENT_SHADER, FRAGMENT_SHADER]]) {
    const shader = gl.createShader(type);
    gl.shaderSource(shader, source);
    gl.compileShader(shader);
    gl.attachShader(program, shader);
  }
  gl.linkProgram(program);
  gl.useProgram(program);
  gl.enable(gl.DEPTH_TEST);
  gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
  gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
  const floatBytes = Float32Array.BYTES_PER_ELEMENT;
  VERTEX_ATTRIBUTES.forEach((name, index) => {
    const location = gl.getAttribLocation(program, name);
    gl.enableVertexAttribArray(location);
    gl.vertexAttribPointer(location, 3, gl.FLOAT, false, FLOATS_PER_VERTEX * floatBytes, 3 * index * floatBytes);
  });
  return program;
}

function drawMesh() {
  if (!gl) return;
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  const height = Math.round(canvas.clientHeight * devicePixelRatio);
  const scale = (0.85 * view.zoom * Math.min(width, height)) / view.radius;
  Object.assign(canvas, { width, height });
  gl.viewport(0, 0, width, height);
  gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
  gl.uniform4f(gl.getUniformLocation(program, "view"), view.yaw, view.pitch, scale / width, scale / height);
  if (view.indexCount) gl.drawElements(gl.TRIANGLES, view.indexCount, gl.UNSIGNED_INT, 0);
}

export function loadMesh(pictures, camera) {
  const vertices = new Float32Array(decodeBase64(pictures.vertices).buffer);
  const indices = new Uint32Array(decodeBase64(pictures.faces).buffer);
  let radius = 0;
  for (let offset = 0; offset < vertices.length; offset += FLOATS_PER_VERTEX) {
    radius = Math.max(radius, Math.hypot(...vertices.subarray(offset, offset + 3)));
  }
  gl?.bufferData(gl.ARRAY_BUFFER, vertices, gl.STATIC_DRAW);
  gl?.bufferData(gl.ELEMENT_ARRAY_BUFFER, indices, gl.STATIC_DRAW);
  // The initial viewpoint is that of the first photo.
  const yaw = toRadians(camera?.azimuth ?? 35);
  const pitch = toRadians(Math.max(15, camera?.elevation ?? 25));
  Object.assign(view, { indexCount: indices.length, radius, yaw, pitch, zoom: 1 });
  canvas.tabIndex = 0;
  drawMesh();
}

export function clearMesh() {
  view.indexCount = 0;
  canvas.tabIndex = -1;
  drawMesh();
}

function setView({ yaw = view.yaw, pitch = view.pitch, zoom = view.zoom }) {
  Object.assign(view, { yaw, pitch: clamp(pitch, -MAX_PITCH, MAX_PITCH), zoom: clamp(zoom, MIN_ZOOM, MAX_ZOOM) });
  drawMesh();
}

canvas.onpointerdown = (startEvent) => {
  const { yaw, pitch } = view;
  canvas.setPointerCapture(startEvent.pointerId);
  canvas.onpointermove = (event) => {
    setView({
      yaw: yaw + (event.clientX - startEvent.clientX) / PIXELS_PER_RADIAN,
      pitch: pitch + (event.clientY - startEvent.clientY) / PIXELS_PER_RADIAN,
    });
  };
};
canvas.onlostpointercapture = () => {
  canvas.onpointermove = null;
};
canvas.onwheel = (event) => {
  if (!view.indexCount) return;
  event.preventDefault();
  setView({ zoom: view.zoom * Math.exp(-event.deltaY / 800) });
};
canvas.onkeydown = (event) => {
  if (hasShortcutModifier(event)) return;
  if (event.key in ARROW_DIRECTIONS) {
    const [x, y] = ARROW_DIRECTIONS[event.key];
    setView({ yaw: view.yaw + x * RADIANS_PER_KEY_PRESS, pitch: view.pitch + y * RADIANS_PER_KEY_PRESS });
  } else if (event.key in ZOOM_FACTORS) {
    setView({ zoom: view.zoom * ZOOM_FACTORS[event.key] });
  } else {
    return;
  }
  event.preventDefault();
};
new ResizeObserver(drawMesh).observe(canvas);
