"use strict";

// The longest of 1, 2 or 5 times a power of ten that takes at most a quarter of the width.
function drawScaleBar(bar, width, unit) {
  const decade = 10 ** Math.floor(Math.log10(width / 4));
  const length = decade * [5, 2, 1].find((factor) => factor * decade <= width / 4);
  bar.style.width = `${(100 * length) / width}%`;
  bar.textContent = unit === "Å" && length >= 100 ? `${length / 10} nm` : `${length} ${unit}`;
}

function startPlane(figure, viewer, moveSplit) {
  const plane = JSON.parse(figure.querySelector("script").textContent);
  const depth = figure.querySelector(".depth");
  const frame = figure.querySelector(".frame");
  const raw = viewer.querySelector(".show-raw");
  const show = () => {
    for (const image of frame.querySelectorAll("img")) {
      const kind = image.className === "before" && !raw.checked ? "smooth" : image.className;
      image.src = plane[kind][depth.value];
    }
    figure.querySelector("output").textContent = `${plane.axis} = ${plane.places[depth.value]}`;
  };
  const drag = (event) => {
    const box = frame.getBoundingClientRect();
    if (event.buttons === 1) moveSplit((100 * (event.clientX - box.left)) / box.width);
  };
  depth.addEventListener("input", show);
  raw.addEventListener("change", show);
  frame.addEventListener("pointerdown", drag);
  frame.addEventListener("pointermove", drag);
  drawScaleBar(frame.querySelector(".scale"), plane.width * viewer.dataset.pixel, viewer.dataset.unit);
  show();
}

function startViewer(viewer) {
  const split = viewer.querySelector(".split");
  const moveSplit = (percent) => {
    split.value = percent;
    viewer.style.setProperty("--split", `${split.value}%`);
  };
  split.addEventListener("input", () => moveSplit(split.value));
  moveSplit(split.value);
  for (const layer of ["mask", "doubt"]) {
    viewer.querySelector(`.show-${layer}`)?.addEventListener("change", (event) => {
      for (const image of viewer.querySelectorAll(`.${layer}`)) image.hidden = !event.target.checked;
    });
  }
  for (const figure of viewer.querySelectorAll(".plane")) startPlane(figure, viewer, moveSplit);
}

function fill(tomogram) {
  const template = tomogram.querySelector("template");
  if (!tomogram.open || !template) return;
  template.replaceWith(template.content);
  tomogram.querySelectorAll(".viewer").forEach(startViewer);
}

for (const tomogram of document.querySelectorAll(".tomogram")) {
  tomogram.addEventListener("toggle", () => fill(tomogram));
  fill(tomogram);
}
