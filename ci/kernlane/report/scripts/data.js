// The data, as page_data.py packs it. A cell is an index into each list of `cells`.

const byId = (id) => document.getElementById(id);
const table = byId("matrix");
const states = [...byId("filters").children].map((button) => button.value); // Worst first.
const MISSING = states.indexOf("missing"); // Before this, a state is bad.
const ROUTINE = states.indexOf("xfailed"); // From here on, a state is no trouble.
const columns = [...table.querySelectorAll(".column")].map((head) => ({
  name: head.firstElementChild.textContent,
  hardware: head.lastElementChild.textContent,
  isCompiled: head.classList.contains("compile"),
  isImported: head.classList.contains("imported"),
  isAbsent: head.classList.contains("absent"),
}));

const { stems, cells, details, strips, runs, parameters } = JSON.parse(byId("cells").textContent);
const stateOf = (cell) => states[cells.state[cell]];
const ageOf = (cell) => ["", "new", "old"][cells.age[cell]];
const messages = details.map(({ message = [], output = [] }) => [...message, "\n", ...output].join("").toLowerCase());
const tests = stems.flatMap(([stem, endings]) => endings.map((ending) => stem + ending))
  .map((id, number) => ({ id, number, rank: ROUTINE, isNew: false, cells: [] }));
cells.test.forEach((number, cell) => {
  const test = tests[number];
  test.cells.push(cell);
  test.rank = Math.min(test.rank, cells.state[cell]);
  test.isNew ||= ageOf(cell) === "new";
});

const worstFirst = (one, other) => other.isNew - one.isNew || one.rank - other.rank;
const natural = new Intl.Collator("en", { numeric: true }).compare;
const byValue = (one, other) => one - other || natural(one, other);
const files = [...Map.groupBy(tests.toSorted(worstFirst), (test) => test.id.split("::", 1)[0])]
  .map(([name, tests]) => ({ name, tests }));

const namesByPosition = new Map(parameters.names);

/** Each as NAME=VALUE. Without a plan, they are read from the id as in causes/parameters.py. */
function parametersOf({ id, number }) {
  if (parameters.tests[number]) return parameters.tests[number].map((pair) => parameters.pairs[pair]);
  const start = id.indexOf("[");
  if (start < 0) return [];
  const names = namesByPosition.get(id.slice(0, start)) ?? [];
  return id.slice(start + 1, -1).split(/(?<=[^-=])(?<!\de)-/)
    .map((value, position) => (value.includes("=") ? value : `${names[position] ?? `parameter ${position + 1}`}=${value}`));
}

const nameIn = (pair) => pair.slice(0, pair.indexOf("="));
const valueIn = (pair) => pair.slice(pair.indexOf("=") + 1);

const wordFor = (state, column) => (state === "passed" && columns[column].isCompiled ? "compiled" : state);
const thousands = new Intl.NumberFormat("en").format;
const counted = (number, noun) => `${thousands(number)} ${noun}${number === 1 ? "" : "s"}`;

function time(cell) {
  const milliseconds = cells.milliseconds[cell];
  if (stateOf(cell) === "missing" || typeof milliseconds !== "number") return "";
  return milliseconds < 1000 ? `${milliseconds} ms` : `${(milliseconds / 1000).toFixed(1)} s`;
}

function tolerance(cell) {
  const permille = cells.permille[cell];
  return typeof permille === "number" ? `${thousands(permille / 10)}%` : permille && `${permille} times`;
}

function memory(cell) {
  const mebibytes = cells.bytes[cell] / 2 ** 20;
  return mebibytes && (mebibytes < 1024 ? `${mebibytes.toFixed(1)} MiB` : `${(mebibytes / 1024).toFixed(2)} GiB`);
}
