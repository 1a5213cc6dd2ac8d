// Requests to the server. Each failure is an Error whose message is for the user.

export class ConnectionError extends Error {}

async function sendRequest(url, options) {
  const response = await fetch(url, options).catch(() => {
    throw new ConnectionError("The server did not respond. Check that it is running, and your connection.");
  });
  if (!response.ok) {
    const { detail } = await response.json().catch(() => ({}));
    throw Error(detail ?? `The server failed with status ${response.status}.`);
  }
  return response;
}

export async function fetchHealth() {
  return (await sendRequest("health")).json();
}

export async function fetchExampleFile() {
  return new File([await (await sendRequest("example.png")).blob()], "example.png");
}

export async function fetchPreview(file, signal) {
  const body = new FormData();
  body.append("photo", file);
  return (await sendRequest("preview", { method: "POST", body, signal })).json();
}

export function postPhotos(photos, query, signal) {
  const body = new FormData();
  for (const photo of photos) body.append("photos", photo.file);
  body.append("boxes", JSON.stringify(photos.map((photo) => photo.getPixelBox())));
  return sendRequest(`v1/reconstruct?${new URLSearchParams(query)}`, { method: "POST", body, signal });
}
