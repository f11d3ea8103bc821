// The table of tests, as `view` asks for it. Rows are made only when they are shown.

const scroller = table.parentElement;
const FIRST_TESTS = 25; // Of a file that opens by itself.
const FIRST_TROUBLED = 8; // If there are other files to see.
const STEP = columns.length > 10 ? 50 : columns.length > 4 ? 100 : 200; // Rows to add at a time: layout is slow.
const fixedRows = [...table.rows].map((row) => [row, ...row.cells]); // With the cells of every column.
let visible = []; // The numbers of the columns that are shown.

function drawTable(shown, isFiltered) {
  visible = [...columns.keys()].filter((column) => !view.has("card") || columns[column].name === view.get("card"));
  for (const [row, label, ...all] of fixedRows) row.replaceChildren(label, ...visible.map((column) => all[column]));
  for (const group of table.querySelectorAll(".file")) group.remove();
  table.tFoot.before(...fileGroups(shown, 0, isFiltered));
  table.querySelector(".stop")?.setAttribute("tabindex", 0);
  const isOpen = (test) => test.id === view.get("test");
  const file = view.has("test") && shown.find((file) => file.tests.some(isOpen));
  if (file && !openCell()) table.querySelector(".file").before(fileGroup(file, isFiltered, false));
  keepHeadsInView();
}

function fileGroups(shown, start, isFiltered) {
  const groups = [];
  const drawn = new Set([...table.querySelectorAll(".toggle")].map((toggle) => toggle.textContent));
  let next = start;
  for (let rows = 0; next < shown.length && rows < STEP; next++) {
    if (drawn.has(shown[next].name)) continue; // It was moved up for its open cell.
    groups.push(fileGroup(shown[next], isFiltered, shown.length === 1));
    rows += groups.at(-1).rows.length;
  }
  if (next < shown.length) {
    const text = `Show more files (${thousands(shown.length - next)} left)`;
    const row = moreRow(text, () => fileGroups(shown, next, isFiltered), (row) => row.parentElement);
    groups.push(element("tbody", { className: "file" }, row));
  }
  return groups;
}

function fileGroup({ name, tests }, isFiltered, isAlone) {
  const toggle = stop("toggle", () => show(toggle.ariaExpanded === "true" ? 0 : STEP), name);
  const head = element("tr", { className: "head" }, element("th", { scope: "row" }, toggle), ...tallies(tests));
  const group = element("tbody", { className: "file" }, head);
  function show(count) {
    toggle.ariaExpanded = count > 0;
    while (head.nextSibling) head.nextSibling.remove();
    if (!count) return;
    const ordered = inOrder(tests);
    // The open cell's row must be drawn, so one that is far down moves to the top.
    const open = ordered.findIndex((test) => test.id === view.get("test"));
    if (open >= STEP) ordered.unshift(...ordered.splice(open, 1));
    group.append(...testRows(ordered, 0, Math.max(count, open < STEP ? open + 1 : 0)));
  }
  const troubled = tests.slice(0, isAlone ? FIRST_TESTS : FIRST_TROUBLED).filter((test) => test.rank < ROUTINE).length;
  const hasOpenCell = view.has("test") && tests.some((test) => test.id === view.get("test"));
  show(isFiltered ? FIRST_TESTS : troubled || (isAlone || hasOpenCell ? FIRST_TESTS : 0));
  return group;
}

const MEASURES = new Map([["time", cells.milliseconds], ["tolerance used", cells.permille], ["GPU memory", cells.bytes]]);

/** By a measure, largest first; by a parameter, smallest first; or else worst first. */
function inOrder(tests) {
  const sort = view.get("sort") ?? "";
  const measure = MEASURES.get(sort);
  const keyOf = (test) => (measure
    ? -Math.max(...test.cells.filter((cell) => visible.includes(cells.column[cell])).map((cell) => measure[cell]))
    : sort.endsWith("=") ? parametersOf(test).find((pair) => pair.startsWith(sort))?.slice(sort.length) : undefined);
  const compare = (one, other) => (one === undefined) - (other === undefined) || (one !== other && byValue(one, other));
  const ordered = tests.map((test) => ({ test, key: keyOf(test) }))
    .sort((a, b) => compare(a.key, b.key) || worstFirst(a.test, b.test) || natural(a.test.id, b.test.id))
    .map(({ test }) => test);
  return sort ? ordered : eachCauseFirst(ordered);
}

/** So the repeats of one cause do not bury another. */
function eachCauseFirst(tests) {
  const seen = new Set([0]);
  const opensCause = (test) => test.cells.filter((cell) => seen.size < seen.add(cells.cause[cell]).size).length > 0;
  const groups = Map.groupBy(tests, opensCause);
  return [true, false].flatMap((isFirst) => groups.get(isFirst) ?? []);
}

const place = (column) => element("td", {}, columns[column].isAbsent && element("span", { className: "no-run" }, "did not run"));

function tallies(tests) {
  const counts = columns.map(() => states.map(() => 0));
  const fresh = columns.map(() => 0);
  for (const test of tests) {
    for (const cell of test.cells) {
      counts[cells.column[cell]][cells.state[cell]]++;
      fresh[cells.column[cell]] += ageOf(cell) === "new";
    }
  }
  return visible.map((column) => {
    const labels = counts[column].map((count, rank) => {
      const word = wordFor(states[rank], column);
      return count && stateLabel(word, `${thousands(count)} ${word}`);
    });
    const news = fresh[column] && ageLabel("new", `${thousands(fresh[column])} new`);
    const made = place(column);
    made.append(element("div", { className: "tally" }, news, ...labels));
    return made;
  });
}

function testRows(tests, start, count) {
  const rows = tests.slice(start, start + count).flatMap(testRow);
  const left = tests.length - start - count;
  if (left > 0) {
    const text = left > STEP ? `Show ${STEP} more of ${thousands(left)}` : `Show ${counted(left, "more test")}`;
    rows.push(moreRow(text, () => testRows(tests, start + count, STEP)));
  }
  return rows;
}

/** With the row of its open cell, if it has one. */
function testRow(test) {
  const name = test.id.replace(/^.*?::/, "");
  const places = new Map(visible.map((column) => [column, place(column)]));
  let detail = [];
  for (const cell of test.cells.filter((cell) => places.has(cells.column[cell]))) {
    const column = cells.column[cell];
    const [word, age] = [wordFor(stateOf(cell), column), ageOf(cell)];
    const label = [stateLabel(word), ageLabel(age), element("small", {}, time(cell)), strip(cell)];
    const button = stop(`cell ${word} ${age}`, () => toggleCell(button, test, cell), ...label);
    const isOpen = test.id === view.get("test") && columns[column].name === view.get("on");
    button.ariaExpanded = isOpen;
    button.ariaLabel = `${word}: ${name}, ${columns[column].name}${age && `, ${age}`}`;
    places.get(column).append(button);
    if (isOpen) detail = [wideRow("detail", detailPanel(test, cell))];
  }
  const head = element("th", { scope: "row", className: test.rank < ROUTINE ? states[test.rank] : "" }, name);
  return [element("tr", { className: "test" }, head, ...places.values()), ...detail];
}

// The open cell.

const openCell = () => table.querySelector(".cell[aria-expanded=true]");

function closeCell() {
  openCell()?.setAttribute("aria-expanded", false);
  table.querySelector(".detail")?.remove();
}

function toggleCell(button, test, cell) {
  const wasOpen = button === openCell();
  closeCell();
  remember(wasOpen ? CLOSED : { test: [test.id], on: [columns[cells.column[cell]].name] });
  if (wasOpen) return;
  button.ariaExpanded = true;
  button.closest("tr").after(wideRow("detail", detailPanel(test, cell)));
  showOpenCell();
}

function showOpenCell() {
  table.querySelector(".detail .pinned").scrollIntoView({ block: "nearest" });
  bringIntoView(openCell());
}

/** Clear of the column heads and the tests' names, which lie over the cells. */
function bringIntoView(button) {
  scroller.style.scrollPaddingLeft = `${table.rows[0].cells[0].offsetWidth + 4}px`;
  button.scrollIntoView({ block: "nearest", inline: "nearest" });
  keepHeadsInView();
  // A scroll margin counts in the table's frame, and not when it is the page that has to scroll.
  scrollBy(0, Math.min(0, button.getBoundingClientRect().top - table.tHead.getBoundingClientRect().bottom));
  keepHeadsInView();
}

/** The heads stick to the table's own frame, and the page can scroll the top of that away. */
function keepHeadsInView() {
  table.tHead.style.top = `${Math.max(0, -scroller.getBoundingClientRect().top - 1)}px`;
}

addEventListener("scroll", keepHeadsInView, { passive: true });
new ResizeObserver(() => table.style.setProperty("--head-height", `${table.tHead.offsetHeight + 4}px`)).observe(table.tHead);
