// Reads the files that a user attaches, and says of each bad one what is wrong with it.

const MOST_PIXELS = 64e6; // the server's limit for all the images of a request
const ROOM_FOR_TEXT = 2 ** 16; // bytes of a request

/** Returns a file as `{ name, url }`, if it is an image that fits a request beside `others`. */
export async function readImage(file, others, largestBody) {
  const room = largestBody - Math.min(ROOM_FOR_TEXT, largestBody / 8);
  const left = ((room - others.reduce((sum, { url }) => sum + url.length, 0)) * 3) / 4; // in base64
  if (file.size > left) {
    const limit = `${megabytes(Math.max(0, left))}${others.length ? " more" : ""}`;
    throw new Error(`${file.name} is too large: it has ${megabytes(file.size)}, and the server takes ${limit}.`);
  }
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that can be read.`);
  });
  const { width, height } = bitmap;
  bitmap.close();
  if (width * height > MOST_PIXELS) {
    throw new Error(`${file.name} is too large: it has ${width} × ${height} pixels.`);
  }
  return { name: file.name, url: await dataUrl(file) };
}

const megabytes = (bytes) => `${(bytes / 1e6).toFixed(2)} MB`;

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
