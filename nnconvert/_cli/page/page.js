const filter = document.getElementById("filter");
const status = document.getElementById("matches");
const modules = [...document.querySelectorAll("#tree details")];
const tensors = [...document.querySelectorAll("#tree .tensor")];
let openBeforeFiltering = null;

// Each row is found by its full name, and by its layer's class.
const paths = new Map();
const searchText = new Map();
for (const module of modules) {
  const summary = module.firstElementChild;
  const parent = paths.get(module.parentElement);
  paths.set(module, (parent ? parent + "." : "") + summary.querySelector("b").textContent);
  searchText.set(module, `${paths.get(module)} ${summary.querySelector("i")?.textContent ?? ""}`.toLowerCase());
}
for (const tensor of tensors) {
  searchText.set(tensor, `${tensor.id.slice(2)} ${searchText.get(tensor.parentElement) ?? ""}`.toLowerCase());
}

function reveal(row) {
  row.hidden = false;
  for (let above = row.parentElement; paths.has(above); above = above.parentElement) {
    above.hidden = false;
    above.open = true;
  }
}

function applyFilter() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const row of searchText.keys()) row.hidden = words.length > 0;
  if (words.length === 0) {
    if (openBeforeFiltering) for (const module of modules) module.open = openBeforeFiltering.has(module);
    openBeforeFiltering = null;
    status.textContent = "";
    return;
  }
  openBeforeFiltering ??= new Set(modules.filter((module) => module.open));
  for (const [row, text] of searchText) if (words.every((word) => text.includes(word))) reveal(row);
  status.textContent = `${tensors.filter((tensor) => !tensor.hidden).length} of ${tensors.length} tensors`;
}

filter.addEventListener("input", applyFilter);
for (const [id, open] of [["expand", true], ["collapse", false]]) {
  document.getElementById(id).addEventListener("click", () => modules.forEach((module) => (module.open = open)));
}
document.addEventListener("click", (event) => {
  const name = event.target.closest("[data-tensor]")?.dataset.tensor;
  const row = name === undefined ? null : document.getElementById(`t-${name}`);
  if (!row) return;
  event.preventDefault();
  reveal(row);
  row.scrollIntoView({ block: "center" });
  row.animate({ background: ["#7c9dff66", "transparent"] }, 2000);
});
