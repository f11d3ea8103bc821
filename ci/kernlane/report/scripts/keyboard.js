// The keyboard.

const SIDE_STEP = 40; // Pixels.

function neighbour(button, key) {
  const stopsOf = (row) => [...row.querySelectorAll(".stop")];
  const row = button.closest("tr");
  const beside = stopsOf(row);
  if (key === "ArrowLeft") return beside[beside.indexOf(button) - 1];
  if (key === "ArrowRight") return beside[beside.indexOf(button) + 1];
  const rows = [...table.rows].filter((row) => row.querySelector(".stop"));
  const here = rows.indexOf(row);
  const target = rows[{ ArrowUp: here - 1, ArrowDown: here + 1, Home: 0, End: rows.length - 1 }[key]];
  const distance = (other) => Math.abs(other.closest("td, th").cellIndex - keyboardColumn);
  return target && stopsOf(target).sort((one, other) => distance(one) - distance(other))[0];
}

let keyboardColumn = 0; // Remembered across a file's head, which has only one button.

table.addEventListener("focusin", ({ target }) => {
  if (!target.matches(".stop")) return;
  table.querySelector(".stop[tabindex='0']")?.setAttribute("tabindex", -1);
  target.tabIndex = 0;
  if (target.matches(".cell")) keyboardColumn = target.parentElement.cellIndex;
  if (target.matches(":focus-visible")) bringIntoView(target);
});

// Safari does not focus a button that is clicked.
table.addEventListener("click", ({ target }) => target.closest(".stop")?.focus(), { capture: true });

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input, select")) return;
  const next = target.matches(".stop") && neighbour(target, key);
  if (key === "/") {
    byId("search").select();
    byId("search").focus();
  } else if (key === "Escape") {
    openCell()?.focus();
    closeCell();
    remember(CLOSED);
  } else if (next) {
    next.focus();
  } else if (target.matches(".stop") && key.startsWith("Arrow")) {
    // At the table's edge, to reach the columns that have no cell. The browser's own scrolling is
    // animated, and would carry the next focused cell out of view.
    scroller.scrollBy({ ArrowLeft: -SIDE_STEP, ArrowRight: SIDE_STEP }[key] ?? 0, 0);
  } else {
    return;
  }
  event.preventDefault();
});
