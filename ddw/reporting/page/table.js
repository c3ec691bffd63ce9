const byId = (id) => document.getElementById(id);
const body = document.querySelector("tbody");
const listed = () => [...body.rows].filter((row) => !row.hidden);
const nameOf = (row) => row.querySelector(".name").textContent;
const markOf = (row) => row.querySelector(".mark");
let shown = null;

function show(row) {
  if (!row) return;
  shown?.classList.remove("shown");
  (shown = row).classList.add("shown");
  byId("shown").querySelector("h2").textContent = `${nameOf(row)}: ${row.querySelector(".status").textContent}`;
  byId("shown").lastElementChild.replaceChildren(row.querySelector("template").content.cloneNode(true));
  byId("shown").querySelectorAll(".viewer").forEach(startViewer);
  listMarked();
}

// As one word for a shell. ddw splits it at commas, so a pattern stands for a name that has one.
function listMarked() {
  const pattern = (name) => name.replace(/[[*?]/g, "[$&]").replace(/,|\s/g, "?");
  const names = [...body.rows].filter((row) => markOf(row).checked).map(nameOf);
  const list = [...new Set(names)].map((name) => (/,|[^\S ]|^ | $/.test(name) ? pattern(name) : name)).join(",");
  const word = /^[\w.,+-]+$/.test(list) ? list : `'${list.replaceAll("'", "'\\''")}'`;
  byId("list").value = list && `${byId("option").value}=${word}`;
  byId("mark-shown").checked = shown && markOf(shown).checked;
}

// Empty cells come last, whichever way it is sorted.
function sortBy(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const { compare } = new Intl.Collator("en", { numeric: true });
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return [cell.dataset.key ?? cell.textContent.trim(), row];
  });
  const numbers = keyed.every(([key]) => !isNaN(key));
  keyed.sort(([a], [b]) => !a - !b || sign * (numbers ? a - b : compare(a, b)));
  body.append(...keyed.map(([, row]) => row));
}

function filter() {
  const [words, status] = [byId("filter").value.toLowerCase(), byId("status").value];
  for (const row of body.rows) {
    const text = `${nameOf(row)} ${row.querySelector(".note").textContent}`.toLowerCase();
    row.hidden = !text.includes(words) || (status !== "" && row.querySelector(".status").textContent !== status);
  }
  byId("count").textContent = `${listed().length} of ${body.rows.length}`;
}

for (const button of document.querySelectorAll("th button")) button.onclick = () => sortBy(button.parentNode);
byId("filter").oninput = byId("status").onchange = filter;
body.onchange = byId("option").onchange = listMarked;
body.onclick = ({ target }) => {
  if (target.closest("td")?.cellIndex === 0) return;
  show(target.closest("tr"));
  byId("shown").scrollIntoView();
};
byId("mark-all").onchange = byId("mark-shown").onchange = ({ target }) => {
  for (const row of target.id === "mark-all" ? listed() : [shown]) markOf(row).checked = target.checked;
  listMarked();
};
byId("previous").onclick = () => show(listed()[listed().indexOf(shown) - 1]);
byId("next").onclick = () => show(listed()[listed().indexOf(shown) + 1]);
byId("copy").onclick = () => {
  byId("list").select();
  document.execCommand("copy"); // the newer clipboard interface needs https
};
filter();
show(body.rows[0]);
