// A coarse map of strengths as a smooth heat map.

export const HEAT_RAMP = [[10, 10, 50], [40, 30, 120], [150, 40, 120], [250, 120, 30], [255, 250, 140]];
const SIDE = 192;

/** The value at a place from 0 to 1, where each of `values` stands for the middle of its cell. */
function between(values, place, read = (value) => value) {
  const along = Math.min(Math.max(place * values.length - 0.5, 0), values.length - 1);
  const share = (1 - Math.cos(Math.PI * (along % 1))) / 2;
  return read(values[Math.floor(along)]) * (1 - share) + read(values[Math.ceil(along)]) * share;
}

/** `map` is rows of equal cells over the whole image. Its strongest cell gets the brightest colour. */
export function drawHeat(canvas, map) {
  canvas.hidden = !map;
  if (!map) return;
  const peak = Math.max(Number.MIN_VALUE, ...map.map((row) => Math.max(...row)));
  const picture = new ImageData(SIDE, SIDE);
  for (let pixel = 0; pixel < SIDE * SIDE; pixel++) {
    const value = between(map, Math.floor(pixel / SIDE) / SIDE, (row) => between(row, (pixel % SIDE) / SIDE));
    const along = Math.min(value / peak, 1) * (HEAT_RAMP.length - 1);
    const [low, high] = [HEAT_RAMP[Math.floor(along)], HEAT_RAMP[Math.ceil(along)]];
    picture.data.set([...low.map((channel, index) => channel + (high[index] - channel) * (along % 1)), 255], 4 * pixel);
  }
  Object.assign(canvas, { width: SIDE, height: SIDE }).getContext("2d").putImageData(picture, 0, 0);
}
