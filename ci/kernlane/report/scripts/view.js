// What the table shows. It all lives in the address after "#", so a link, a reload and Back bring it back.

const CLOSED = { test: [], on: [] };
const MOST_OPTIONS = 200; // Of a parameter's values.
const search = byId("search");
const toggles = { state: [...byId("filters").children], age: [...byId("ages").children] };
let view = new URLSearchParams();
let isTyping = false; // A whole search is one step for Back.

/** Give each key these values, in the address too. */
function remember(changes, { inPlace = false } = {}) {
  const before = String(view);
  for (const [key, values] of Object.entries(changes)) {
    view.delete(key);
    for (const value of values.filter(Boolean)) view.append(key, value);
  }
  if (String(view) !== before) history[inPlace ? "replaceState" : "pushState"](null, "", `#${view}`);
  arrive();
}

function arrive() {
  isTyping = false;
  // The browser would put back a place on the page, but not one in the table's own frame.
  history.scrollRestoration = view.size ? "manual" : "auto";
}

function change(changes, options) {
  remember({ ...CLOSED, ...changes }, options);
  render();
}

function matcher() {
  const words = (view.get("q") ?? "").toLowerCase().split(/\s+/).filter(Boolean);
  const cards = columns.map(({ name, hardware }) => `${name} ${hardware}`.toLowerCase());
  const checks = Object.entries({
    state: stateOf,
    age: ageOf,
    card: (cell) => columns[cells.column[cell]].name,
    cause: (cell) => String(cells.cause[cell]),
  }).map(([key, read]) => [view.getAll(key), read]).filter(([wanted]) => wanted.length);
  const choices = [...Map.groupBy(view.getAll("parameter"), nameIn).values()]; // Any one value of each name.
  if (!(words.length + checks.length + choices.length)) return null;
  return (test) => {
    const pairs = choices.length ? parametersOf(test) : [];
    if (!choices.every((choice) => choice.some((pair) => pairs.includes(pair)))) return false;
    const id = words.length ? test.id.toLowerCase() : "";
    const rest = words.filter((word) => !id.includes(word));
    return test.cells.some((cell) => checks.every(([wanted, read]) => wanted.includes(read(cell)))
      && rest.every((word) => cards[cells.column[cell]].includes(word) || messages[cells.detail[cell]].includes(word)));
  };
}

function render() {
  const matches = matcher();
  const shown = !matches ? files : files
    .map(({ name, tests }) => ({ name, tests: tests.filter(matches) }))
    .filter((file) => file.tests.length);
  drawTable(shown, Boolean(matches) || view.has("sort"));
  const count = shown.reduce((sum, file) => sum + file.tests.length, 0);
  byId("found").value = `${matches ? `${thousands(count)} of ` : ""}${counted(tests.length, "test")}`;
  drawControls();
}

function drawControls() {
  if (search.value !== (view.get("q") ?? "")) search.value = view.get("q") ?? "";
  for (const [key, buttons] of Object.entries(toggles)) {
    for (const button of buttons) button.ariaPressed = view.getAll(key).includes(button.value);
  }
  for (const key of ["card", "cause", "sort"]) {
    byId(key).value = view.get(key) ?? "";
    byId(key).classList.toggle("is-set", view.has(key));
  }
  byId("parameter").value = "";
  byId("chosen").replaceChildren(...view.getAll("parameter").map((pair) =>
    element("button", { onclick: () => (toggle("parameter", pair), byId("parameter").focus()) }, pair)));
}

function toggle(key, value) {
  const values = view.getAll(key);
  change({ [key]: values.includes(value) ? values.filter((other) => other !== value) : [...values, value] });
}

function followAddress() {
  view = new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");
  arrive();
  render();
  if (view.size) byId("tests").scrollIntoView();
  if (openCell()) {
    openCell().focus();
    showOpenCell();
  }
}

function fillMenus() {
  const option = (value, text = value) => element("option", { value }, text);
  const group = (label, options) => options.length && element("optgroup", { label }, ...options);
  const fill = (id, items) => byId(id).append(...items.filter(Boolean));
  const pairs = new Set();
  for (const test of tests) for (const pair of parametersOf(test)) pairs.add(pair);
  const names = [...Map.groupBy(pairs, nameIn)].sort(([one], [other]) => natural(one, other));
  const values = (pairs) => pairs.slice(0, MOST_OPTIONS).sort((one, other) => byValue(valueIn(one), valueIn(other)));
  fill("card", columns.map(({ name }) => option(name)));
  fill("cause", [...document.querySelectorAll(".cause h3")].map((title, index) =>
    option(index + 1, `${title.firstElementChild.textContent}: ${title.lastElementChild.textContent.slice(0, 100)}`)));
  fill("parameter", names.map(([name, pairs]) => group(name, values(pairs).map((pair) => option(pair)))));
  fill("sort", [
    group("Largest first", [...MEASURES.keys()].map((name) => option(name, `By ${name}`))),
    group("Smallest first", names.map(([name]) => option(`${name}=`, `By ${name}`))),
  ]);
  byId("card").hidden = columns.length < 2;
  for (const id of ["cause", "parameter"]) byId(id).hidden = byId(id).length < 2;
}

function linkChangesToTests() {
  const subjects = document.querySelectorAll("#changes .subject");
  const known = new Set(subjects.length ? tests.flatMap(({ id }) => [id, id.split("[", 1)[0]]) : []);
  for (const subject of subjects) {
    const q = subject.textContent;
    if (known.has(q)) subject.replaceChildren(element("a", { href: `#${new URLSearchParams({ q })}` }, q));
  }
}

search.oninput = () => {
  change({ q: [search.value] }, { inPlace: isTyping });
  isTyping = true;
};
for (const [key, buttons] of Object.entries(toggles)) {
  for (const button of buttons) button.onclick = () => toggle(key, button.value);
}
for (const key of ["card", "cause", "sort"]) byId(key).onchange = () => change({ [key]: [byId(key).value] });
byId("parameter").onchange = () => toggle("parameter", byId("parameter").value);
// A link to a section only scrolls, so that the address keeps the view.
for (const link of document.querySelectorAll("header a")) {
  link.onclick = (event) => {
    event.preventDefault();
    byId(link.hash.slice(1)).scrollIntoView();
  };
}
addEventListener("popstate", followAddress);

fillMenus();
linkChangesToTests();
byId("controls").hidden = byId("keys").hidden = false;
followAddress();
