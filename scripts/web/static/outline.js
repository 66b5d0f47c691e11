// A mask in COCO's compressed RLE as an SVG path along the edges of its pixels, to be filled by the even-odd rule.

function readRuns(counts) {
  const runs = [];
  let [value, scale] = [0, 1];
  for (const character of counts) {
    const code = character.charCodeAt(0) - 48;
    value += (code & 31) * scale;
    scale *= 32;
    if (code & 32) continue;
    runs.push(value - (code & 16 ? scale : 0) + (runs.length > 2 ? runs.at(-2) : 0));
    [value, scale] = [0, 1];
  }
  return runs;
}

/** The mask's upright strips, one pixel wide, each as [x, top, bottom]. */
export function stripsOf({ size: [height], counts }) {
  const strips = [];
  let position = 0;
  readRuns(counts).forEach((run, index) => {
    const end = position + run;
    while (index % 2 && position < end) {
      const top = position % height;
      const bottom = Math.min(height, top + end - position);
      strips.push([Math.floor(position / height), top, bottom]);
      position += bottom - top;
    }
    position = end;
  });
  return strips;
}

/** The outline's corners, each as x * (height + 1) + y. Those of two strips cancel where they meet. */
function findCorners(strips, height) {
  const corners = new Set();
  for (const [x, top, bottom] of strips) {
    for (const corner of [x, x + 1].flatMap((column) => [top, bottom].map((y) => column * (height + 1) + y))) {
      if (!corners.delete(corner)) corners.add(corner);
    }
  }
  return corners;
}

/** In sorted order, each second corner is joined to the one before by an edge. */
function pairUp(corners) {
  return new Map(corners.map((corner, index) => [corner, corners[index ^ 1]]));
}

export function outlinePath(mask) {
  const [height] = mask.size;
  const x = (corner) => Math.floor(corner / (height + 1));
  const y = (corner) => corner % (height + 1);
  const unvisited = findCorners(stripsOf(mask), height);
  const vertical = pairUp([...unvisited].sort((a, b) => a - b));
  const horizontal = pairUp([...unvisited].sort((a, b) => y(a) - y(b) || a - b));
  let path = "";
  for (let corner of unvisited) {
    path += `M${x(corner)} ${y(corner)}`;
    while (unvisited.delete(corner)) {
      const turn = vertical.get(corner);
      unvisited.delete(turn);
      corner = horizontal.get(turn);
      path += `V${y(turn)}H${x(corner)}`;
    }
    path += "Z";
  }
  return path;
}
