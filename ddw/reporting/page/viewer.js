"use strict";

// The longest of 1, 2 or 5 times a power of ten that takes at most a quarter of the width.
function scaleFrame(frame, [[, rows], [, columns]], viewer, zoom = 1) {
  const [bar, unit] = [frame.querySelector(".scale"), viewer.dataset.unit];
  const width = (columns * viewer.dataset.voxel) / zoom;
  const decade = 10 ** Math.floor(Math.log10(width / 4));
  const length = decade * [5, 2, 1].find((factor) => factor * decade <= width / 4);
  bar.style.width = `${(100 * length) / width}%`;
  bar.textContent = unit === "Å" && length >= 100 ? `${length / 10} nm` : `${length} ${unit}`;
  frame.style.setProperty("--ratio", columns / rows);
}

function startPlane(figure, plane, viewer) {
  const depth = figure.querySelector(".depth");
  depth.oninput = () => {
    for (const image of figure.querySelectorAll("img")) image.src = plane[image.className][depth.value];
    figure.querySelector("output").textContent = `${plane.axis} = ${plane.ats[depth.value]}`;
  };
  depth.oninput();
  scaleFrame(figure.querySelector(".frame"), plane.spans, viewer);
}

// Before and after zoom about one point, which a double click sets and a drag moves.
function startPair(pair, zoom) {
  let origin = [0.5, 0.5];
  const move = (point) => {
    origin = point.map((share) => Math.min(Math.max(share, 0), 1));
    pair.style.setProperty("--origin", origin.map((share) => `${100 * share}%`).join(" "));
  };
  for (const frame of pair.querySelectorAll(".frame")) {
    const shares = (x, y) => [x / frame.clientWidth, y / frame.clientHeight];
    frame.onpointermove = (event) => {
      if (event.buttons !== 1 || zoom.value <= 1) return;
      move(shares(event.movementX, event.movementY).map((step, n) => origin[n] - step / (zoom.value - 1)));
    };
    frame.ondblclick = (event) => {
      move(shares(event.offsetX, event.offsetY).map((at, n) => origin[n] + (at - origin[n]) / zoom.value));
      zoom.value = zoom.value === zoom.max ? 1 : 2 * zoom.value;
      zoom.oninput();
    };
  }
  move(origin);
}

function startViewer(viewer) {
  const [planes, places] = JSON.parse(viewer.querySelector("script").textContent);
  const [place, zoom, box] = [".place", ".zoom", ".box"].map((name) => viewer.querySelector(name));
  const pairs = viewer.querySelectorAll(".pair");
  place.onchange = zoom.oninput = () => {
    const views = places[place.selectedIndex];
    viewer.style.setProperty("--zoom", zoom.value);
    views.forEach((view, plane) => {
      pairs[plane].querySelectorAll("figure").forEach((figure, side) => {
        figure.querySelector("img").src = view.images[side];
        figure.querySelector("output").textContent = `at ${planes[plane].axis} = ${view.at}`;
        scaleFrame(figure.querySelector(".frame"), view.spans, viewer, zoom.value);
      });
    });
    [["bottom", "height"], ["left", "width"]].forEach(([side, size], n) => {
      const [[start, length], [first, whole]] = [views[0].spans[n], planes[0].spans[n]];
      box.style[side] = `${(100 * (start - first)) / whole}%`;
      box.style[size] = `${(100 * length) / whole}%`;
    });
  };
  zoom.oninput();
  for (const pair of pairs) startPair(pair, zoom);
  viewer.querySelectorAll(".plane").forEach((figure, n) => startPlane(figure, planes[n], viewer));
  for (const layer of ["box", "mask", "doubt"]) {
    viewer.querySelector(`.show-${layer}`)?.addEventListener("change", (event) => {
      for (const one of viewer.querySelectorAll(`.${layer}`)) one.hidden = !event.target.checked;
    });
  }
}
